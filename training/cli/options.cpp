#include "cli/options.h"

#include <strings.h>

#include <algorithm>
#include <filesystem>
#include <vector>

#include "cli/flags.h"
#include "cli/options_file.h"
#include "model/config.h"
#include "model/families/config_file.h"

namespace trainer {
namespace {

// The flags whose defaults depend on the model.
struct ModelDefaults {
  int64_t seq_len;
  int64_t batch_size;
  double learning_rate;
};

ModelDefaults defaults_for(const Options& options) {
  if (!options.model_is_preset) return {2048, 1, 2e-5};
  return options.model == "tiny" ? ModelDefaults{128, 8, 1e-3} : ModelDefaults{2048, 1, 3e-4};
}

// Or is that folder. Neither need exist.
bool lies_in(const Path& path, const Path& folder) {
  if (path.empty()) return false;
  std::error_code unknown;
  const Path within = relative(absolute(path), absolute(folder), unknown);
  return !within.empty() && *within.begin() != "..";
}

// Nobody who has a folder of that name expects random weights, unless the run itself writes there.
bool names_a_preset(const Options& options) {
  if (!model_presets().contains(options.model)) return false;
  const Path folder = options.model;
  std::error_code unknown;
  if (is_directory(folder, unknown) || is_symlink(folder, unknown)) {
    if (exists(folder / kConfigFileName, unknown)) return false;
    if (lies_in(options.output, folder)) return true;
    throw UsageError(formatted(
        "--model {0} is both a preset with random weights and a folder here, which has no {1}. "
        "Name the folder that holds the model, or for the preset, rename {0}",
        options.model, kConfigFileName));
  }
  for (const auto& entry : std::filesystem::directory_iterator(".", unknown)) {
    const std::string name = entry.path().filename();
    if (strcasecmp(name.c_str(), options.model.c_str()) == 0 &&
        exists(entry.path() / kConfigFileName, unknown)) {
      throw UsageError(formatted(
          "--model {} is a preset with random weights; for the folder here, write --model {}",
          options.model, name));
    }
  }
  return true;
}

void fill_dependent_defaults(const CLI::App& app, Options& options) {
  for (const CLI::Option* option : app.get_options()) {
    if (option->count() > 0) options.given.insert(option->get_name());
  }
  options.model_is_preset = names_a_preset(options);
  const ModelDefaults defaults = defaults_for(options);
  if (!options.gave("--seq-len")) options.batch.seq_len = defaults.seq_len;
  if (!options.gave("--batch-size")) options.batch.batch_size = defaults.batch_size;
  if (!options.gave("--lr")) options.schedule.peak = defaults.learning_rate;
  // The clock's checkpoints would take the places of those that were asked for.
  if (options.save_every > 0 && !options.gave("--save-minutes")) options.save_minutes = 0;
  options.set_steps(options.schedule.steps);
}

void check_output_flags(const Options& options) {
  if (options.projected_ranks && !options.output.empty()) {
    throw UsageError("--project-ranks trains no real model, so it takes no --output");
  }
  for (const char* flag :
       {"--save-every", "--save-minutes", "--keep-checkpoints", "--stop-after"}) {
    if (options.gave(flag) && !options.saves()) {
      throw UsageError(formatted("{} requires --output, since this run saves nothing", flag));
    }
  }
  for (const char* name : {"model", "checkpoints"}) {
    const Path own = Path(options.output) / name;
    if (!options.output.empty() && lies_in(options.metrics, own)) {
      throw UsageError(formatted("--metrics lies where the run writes {}", own.string()));
    }
  }
  if (!options.model_is_preset && options.data.empty() && !options.output.empty() &&
      !options.resume && options.schedule.steps > 0 && is_directory(Path(options.model))) {
    throw UsageError(formatted(
        "--data is missing: {} would be trained on random tokens and saved. To copy its weights as "
        "they are, pass --steps 0",
        options.model));
  }
}

void check_together(const Options& options) {
  if (options.model.empty()) throw UsageError("--model is required");
  if (options.batch.micro_batch_tokens() > kMaxMicroBatchTokens) {
    throw UsageError(
        formatted("--batch-size times --seq-len must be at most {}", kMaxMicroBatchTokens));
  }
  if (options.batch.step_tokens() > kMaxStepTokens) {
    throw UsageError(formatted("--grad-accum makes a step of {} tokens; the most is {}",
                               options.batch.step_tokens(), kMaxStepTokens));
  }
  if (options.epochs && options.data.empty()) throw UsageError("--epochs needs --data");
  check_output_flags(options);
}

// Returns nothing if it has answered --help or --version.
std::optional<Options> parse_arguments(const std::vector<std::string>& arguments) {
  CLI::App app("Trains a Qwen3, Qwen2 or Llama model on stepfuse's kernels.", "stepfuse-train");
  app.set_version_flag("--version", formatted("stepfuse-train {}.{}.{}", STEPFUSE_VERSION_MAJOR,
                                              STEPFUSE_VERSION_MINOR, STEPFUSE_VERSION_PATCH));
  app.get_formatter()->column_width(38);
  Options options;
  add_flags(app, options);
  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what());
  }
  fill_dependent_defaults(app, options);
  check_together(options);
  options.arguments = arguments;
  return options;
}

// The value that the arguments last give a flag, or "" if they name it with none.
std::optional<std::string> value_given(const std::vector<std::string>& arguments,
                                       const std::string& flag) {
  std::optional<std::string> value;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i] == flag) value = i + 1 < arguments.size() ? arguments[i + 1] : "";
    if (arguments[i].starts_with(flag + "=")) value = arguments[i].substr(flag.size() + 1);
  }
  return value;
}

// The arguments that a file stands for, less any that the command line's exclude.
std::vector<std::string> arguments_from(const Path& file, const std::vector<std::string>& given) {
  CLI::App app;
  Options unused;
  add_flags(app, unused);
  std::vector<std::string> arguments;
  for (const auto& [place, flag, value, truth] : read_options_file(file)) {
    CLI::Option* const option = app.get_option_no_throw(flag);
    const std::string key = flag.substr(2);
    if (option == nullptr || flag == "--config" || flag == "--help") {
      throw UsageError(formatted("{}: {} is not an option", place, key));
    }
    if (const bool is_switch = option->get_expected_min() == 0; is_switch != truth.has_value()) {
      throw UsageError(
          formatted("{}: {} must {}be true or false", place, key, is_switch ? "" : "not "));
    }
    try {
      if (!truth) option->add_result(value)->run_callback();
    } catch (const CLI::Error& error) {
      throw UsageError(formatted("{}: {}", place, error.what()));
    }
    const auto excluded = option->get_excludes();
    const auto is_given = [&](const CLI::Option* other) {
      return value_given(given, other->get_name()).has_value();
    };
    if (truth == false || std::any_of(excluded.begin(), excluded.end(), is_given)) continue;
    arguments.push_back(truth ? flag : formatted("{}={}", flag, value));
  }
  return arguments;
}

}  // namespace

void Options::set_steps(int64_t steps) {
  schedule.steps = steps;
  schedule.warmup_steps = warmup_steps.value_or(steps / 10);
}

std::optional<Options> parse_options(int argc, const char* const* argv) {
  std::vector<std::string> arguments(argv + 1, argv + argc);
  if (const std::string file = value_given(arguments, "--config").value_or(""); !file.empty()) {
    const std::vector<std::string> earlier = arguments_from(file, arguments);
    arguments.insert(arguments.begin(), earlier.begin(), earlier.end());
  }
  return parse_arguments(arguments);
}

Options with_defaults(const Options& options, std::vector<std::string> defaults) {
  defaults.insert(defaults.end(), options.arguments.begin(), options.arguments.end());
  return parse_arguments(defaults).value();
}

}  // namespace trainer
