#include "run/options.h"

#include <strings.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "common/files.h"
#include "model/config.h"
#include "model/families/config_file.h"

namespace trainer {
namespace {

// Whether the path is the folder or inside it. Neither need exist.
bool lies_in(const Path& path, const Path& folder) {
  if (path.empty()) return false;
  std::error_code unknown;
  const Path within = relative(absolute(path), absolute(folder), unknown);
  return !within.empty() && *within.begin() != "..";
}

// A user who has a folder with a preset's name means the folder, unless it is this run's output.
bool names_a_preset(const Options& options) {
  if (!model_presets().contains(options.model)) return false;
  const Path folder = options.model;
  std::error_code unknown;
  if (is_directory(folder, unknown) || is_symlink(folder, unknown)) {
    if (exists(folder / kConfigFileName, unknown)) return false;
    if (lies_in(options.output, folder)) return true;
    throw UsageError(
        "--model {0} is both a preset with random weights and a folder here, which has no {1}. "
        "Name the folder that holds the model, or for the preset, rename {0}",
        options.model, kConfigFileName);
  }
  for (const auto& entry : std::filesystem::directory_iterator(".", unknown)) {
    const std::string name = entry.path().filename();
    if (strcasecmp(name.c_str(), options.model.c_str()) == 0 &&
        exists(entry.path() / kConfigFileName, unknown)) {
      throw UsageError(
          "--model {} is a preset with random weights; for the folder here, write --model {}",
          options.model, name);
    }
  }
  return true;
}

void check_output_flags(const Options& options) {
  if (options.projected_ranks && !options.output.empty()) {
    throw UsageError("--project-ranks trains no real model, so it takes no --output");
  }
  for (const char* flag :
       {"--save-every", "--save-minutes", "--keep-checkpoints", "--stop-after"}) {
    if (options.gave(flag) && !options.saves()) {
      throw UsageError("{} requires --output, since this run saves nothing", flag);
    }
  }
  if (options.merge && !options.saves()) {
    throw UsageError("--merge requires --output, since this run saves nothing");
  }
  if (options.keep_best && (!options.saves() || options.keep_checkpoints == 0)) {
    throw UsageError("--keep-best needs checkpoints, and this run keeps none");
  }
  std::vector<const char*> own_folders{"model", "checkpoints"};
  if (options.lora_rank) own_folders.push_back("adapter");
  for (const char* name : own_folders) {
    const Path own = Path(options.output) / name;
    if (!options.output.empty() && lies_in(options.metrics, own)) {
      throw UsageError("--metrics lies where the run writes {}", own.string());
    }
  }
  if (!options.model_is_preset && options.data.empty() && !options.output.empty() &&
      !options.resume && options.schedule.steps > 0 && is_directory(Path(options.model))) {
    throw UsageError(
        "--data is missing: {} would be trained on random tokens and saved. To copy its weights as "
        "they are, pass --steps 0",
        options.model);
  }
}

// Whether --model is DIR/model, or has a link to a file in it.
bool base_lies_in_own_export(const Options& options) {
  if (options.model_is_preset || options.output.empty()) return false;
  std::error_code unknown;
  return options.model_is_own_export() ||
         std::ranges::any_of(std::filesystem::directory_iterator(options.model, unknown),
                             [&](const auto& entry) {
                               return entry.is_symlink(unknown) && entry.is_regular_file(unknown) &&
                                      lies_in(entry, Path(options.output) / "model");
                             });
}

void check_lora_flags(const Options& options) {
  if (!options.lora_rank) {
    // A resume may yet take the rank from its checkpoint.
    if (const auto flag = options.lora_flag(); flag && !options.resume)
      throw UsageError("{} requires --lora-rank", *flag);
    return;
  }
  if (options.precision->make_lora_linear == nullptr) {
    throw UsageError("LoRA (--lora-rank) does not run with {}; leave it out, or use {}",
                     options.precision->flag, kInt8.flag);
  }
  for (const auto& [flag, dtype] : {std::pair{"--optimizer-state", options.memory.state_dtype},
                                    {"--grad-accum-dtype", options.memory.accumulator_dtype},
                                    {"--reduce-dtype", options.reduce_dtype}}) {
    if (dtype.value_or(kF32) == kF32) continue;
    throw UsageError(
        "{} must be fp32 or auto with LoRA (--lora-rank): adapters, their gradients and their "
        "state are always fp32",
        flag);
  }
  if (base_lies_in_own_export(options)) {
    throw UsageError(
        "--model {} has its files where this run's merged model belongs, so it cannot be the "
        "adapters' base too; {}",
        options.model,
        options.resume ? "give the --model that the run started from" : "choose another --output");
  }
}

double default_learning_rate(const Options& options) {
  if (options.model_is_preset) return options.model == "tiny" ? 1e-3 : 3e-4;
  return options.lora_rank ? 2e-4 : 2e-5;
}

}  // namespace

std::string lora_targets_text(const std::set<std::string>& targets) {
  std::string text;
  for (const char* target : kLoraTargets) {
    if (targets.contains(target)) text += formatted("{}{}", text.empty() ? "" : ",", target);
  }
  return text;
}

std::optional<std::string> Options::lora_flag() const {
  for (const char* flag : {"--lora-rank", "--lora-alpha", "--lora-targets"}) {
    if (gave(flag)) return flag;
  }
  if (merge) return "--merge";
  return std::nullopt;
}

bool Options::model_is_own_export() const {
  std::error_code absent;
  return !output.empty() && equivalent(Path(output) / "model", Path(model), absent);
}

void Options::set_steps(int64_t steps) {
  schedule.steps = steps;
  if (!gave("--warmup-steps")) schedule.warmup_steps = steps / 10;
}

void Options::complete() {
  if (model.empty()) throw UsageError("--model is required");
  model_is_preset = names_a_preset(*this);
  if (!exported.empty()) {
    // An export is a resume that takes no step, so the run's own command may be given again.
    resume = true;
    metrics.clear();
    stop_after.reset();
    epochs.reset();
  }
  const bool tiny = model_is_preset && model == "tiny";
  if (!gave("--seq-len")) batch.seq_len = tiny ? 128 : 2048;
  if (!gave("--batch-size")) batch.batch_size = tiny ? 8 : 1;
  if (!gave("--lr")) schedule.peak = default_learning_rate(*this);
  // Timed checkpoints would push those of --save-every out of the few that are kept.
  if (save_every > 0 && !gave("--save-minutes")) save_minutes = 0;
  set_steps(schedule.steps);

  if (batch.micro_batch_tokens() > kMaxMicroBatchTokens) {
    throw UsageError("--batch-size times --seq-len must be at most {}", kMaxMicroBatchTokens);
  }
  if (batch.step_tokens() > kMaxStepTokens) {
    throw UsageError("--grad-accum makes a step of {} tokens; the most is {}", batch.step_tokens(),
                     kMaxStepTokens);
  }
  if (epochs && data.empty()) throw UsageError("--epochs needs --data");
  check_lora_flags(*this);
  check_output_flags(*this);
}

void Flag::set(const std::string& text) const {
  try {
    value.set(text);
  } catch (const Error& error) {
    throw UsageError("{}: {}", name, error.what());
  }
}

}  // namespace trainer
