#include "cli/settings.h"

#include <sstream>

#include "checkpoint/together.h"
#include "common/checksum.h"
#include "model/families/config_file.h"

namespace trainer {
namespace {

template <class Value>
std::string exact_text(const Value& value) {
  return formatted("{}", value);
}

std::string choice_text(std::optional<DType> dtype) { return dtype ? dtype_name(*dtype) : "auto"; }

template <class Value>
std::string given_text(const std::optional<Value>& value) {
  return value ? exact_text(*value) : "not given";
}

std::string recompute_text(std::optional<Recompute> level) {
  if (!level) return "auto";
  if (level == Recompute::kNone) return "none";
  return level == Recompute::kMlp ? "mlp" : "all";
}

std::string identity_of(const DataPart& part) {
  return part.corpus ? part.corpus->identity() : "not given";
}

std::string identity_label(const std::string& key) {
  return key == "tokenizer" ? "the model's tokenizer" : "--" + key;
}

// All that decides what the ranks compute, or which collectives and exchanges they make.
Settings job_settings(const Options& options, const ModelConfig& config, const JobData& data) {
  const MemoryLimits& memory = options.memory;
  Settings flags = training_flags(options);
  flags.insert(
      {{"data", identity_of(data.training_part)},
       {"device", options.team.on_gpu ? "cuda" : "cpu"},
       {"dtype", choice_text(options.dtype)},
       {"optimizer-state", choice_text(memory.state_dtype)},
       {"grad-accum-dtype", choice_text(memory.accumulator_dtype)},
       {"reduce-dtype", choice_text(options.reduce_dtype)},
       {"recompute", recompute_text(memory.recompute)},
       {"keep-gathered", memory.keep_gathered ? exact_text(*memory.keep_gathered) : "auto"},
       {"deterministic", exact_text(options.deterministic)},
       {"model", options.model_is_preset ? options.model : "a folder"},
       {"output", options.output.empty() ? "not given" : "given"},
       {"no-save", exact_text(options.no_save)},

       {"overwrite", exact_text(options.overwrite)},
       {"resume", exact_text(options.resume)},
       {"stop-after", given_text(options.stop_after)},
       {"epochs", given_text(options.epochs)},
       {"validation-data", identity_of(data.validation_part)},
       {"validate-every", given_text(options.validate_every)},
       {"validation-sequences", given_text(options.validation_sequences)},
       {"dry-run", exact_text(options.dry_run)}});
  Settings settings;
  for (const auto& [flag, value] : flags) settings["--" + flag] = value;
  for (const auto& [key, value] : config_values(config)) settings["the model's " + key] = value;
  return settings;
}

void require_agreement(Team& team, const Settings& settings) {
  std::string values;
  for (const auto& setting : settings) values += setting.second + '\n';
  const std::vector<std::string> all = team.exchange(values);
  for (size_t rank = 1; rank < all.size(); ++rank) {
    std::istringstream first_lines(all.front());
    std::istringstream other_lines(all[rank]);
    for (const auto& setting : settings) {
      std::string first;
      std::string other;
      std::getline(first_lines, first);
      std::getline(other_lines, other);
      if (first == other) continue;
      throw SharedError(
          formatted("the ranks' settings differ: {} is {} on rank 0, but {} on rank {}",
                    setting.first, first, other, rank));
    }
  }
}

void require_same(const std::string& name, const std::string& given, const std::string& saved,
                  const Checkpoint& checkpoint) {
  if (given == saved) return;
  fail("--resume: {} is {}, but {} was saved with {}; give the same again, or start a new run",
       name, given, checkpoint.folder.string(), saved);
}

}  // namespace

Settings training_flags(const Options& options) {
  return {{"seed", exact_text(options.seed)},
          {"no-shuffle", exact_text(!options.shuffle)},
          {"fp8", exact_text(options.fp8)},
          {"ignore-token", exact_text(options.ignored_token)},
          {"seq-len", exact_text(options.batch.seq_len)},
          {"batch-size", exact_text(options.batch.batch_size)},
          {"grad-accum", exact_text(options.batch.micro_batches)},
          {"steps", exact_text(options.schedule.steps)},
          {"warmup-steps", exact_text(options.schedule.warmup_steps)},
          {"lr", exact_text(options.schedule.peak)},
          {"min-lr-ratio", exact_text(options.schedule.final_ratio)},
          {"weight-decay", exact_text(options.adamw.weight_decay)},
          {"beta1", exact_text(options.adamw.beta1)},
          {"beta2", exact_text(options.adamw.beta2)},
          {"adam-eps", exact_text(options.adamw.eps)},
          {"max-grad-norm", exact_text(options.adamw.max_grad_norm)},
          {"save-every", exact_text(options.save_every)},
          {"save-minutes", exact_text(options.save_minutes)},
          {"keep-checkpoints", exact_text(options.keep_checkpoints)}};
}

std::string data_fingerprint(const JobData& data) {
  const auto& corpus = data.training_part.corpus;
  return corpus ? fingerprint(corpus->file().bytes()) : "random tokens";
}

Settings identities_of(const JobData& data, const ModelSource& model,
                       const std::function<void()>& on_progress) {
  return {
      {"data", identity_of(data.training_part)},
      {"model", model.identity(on_progress)},
      {"tokenizer", data.training_part.survey.places > 0 ? model.tokenizer.identity() : "none"}};
}

void check_ranks_agree(Team& team, const Options& options, const ModelConfig& config,
                       const JobData& data) {
  require_agreement(team, job_settings(options, config, data));
}

void check_identities_agree(Team& team, const Settings& identities) {
  Settings labelled;
  for (const auto& [key, value] : identities) labelled[identity_label(key)] = value;
  require_agreement(team, labelled);
}

void check_plans_agree(Team& team, const MemoryChoices& choices) {
  require_agreement(team,
                    {{"the choice of --optimizer-state", dtype_name(choices.state_dtype)},
                     {"the choice of --grad-accum-dtype", dtype_name(choices.accumulator_dtype)},
                     {"the choice of --keep-gathered", exact_text(choices.keep_gathered)}});
}

Options resumed_options(const Options& given, const ModelConfig& config, const JobData& data,
                        const Settings& identities, const Checkpoint& checkpoint) {
  const Manifest& manifest = checkpoint.manifest;
  const Settings saved_model = config_values(checkpoint.config);
  for (const auto& [key, value] : config_values(config)) {
    require_same("the model's " + key, value, saved_model.at(key), checkpoint);
  }
  require_same("--data", data_fingerprint(data), manifest.data, checkpoint);
  for (const auto& [key, value] : identities) {
    const auto saved = manifest.identities.find(key);
    if (saved == manifest.identities.end()) continue;
    require_same(identity_label(key), value, saved->second, checkpoint);
  }

  const auto interval = manifest.flags.find("save-every");
  const bool leaves_the_clock =
      given.save_every > 0 && (interval == manifest.flags.end() || interval->second == "0");
  std::vector<std::string> defaults;
  for (const auto& flag : training_flags(given)) {
    const auto saved = manifest.flags.find(flag.first);
    if (saved == manifest.flags.end() || (given.epochs && flag.first == "steps") ||
        (leaves_the_clock && flag.first == "save-minutes")) {
      continue;
    }
    defaults.push_back(formatted("--{}={}", flag.first, saved->second));
  }
  Options options = with_defaults(given, defaults);
  options.team = given.team;

  // With other values, the saved data position would mean other sequences.
  const Settings flags = training_flags(options);
  for (const std::string flag : {"seed", "no-shuffle", "seq-len"}) {
    const auto saved = manifest.flags.find(flag);
    if (saved == manifest.flags.end()) fail("{} records no --{}", checkpoint.folder.string(), flag);
    require_same("--" + flag, flags.at(flag), saved->second, checkpoint);
  }

  const auto keep = [&](const char* flag, std::optional<DType>& dtype, DType saved) {
    require_same(flag, dtype_name(dtype.value_or(saved)), dtype_name(saved), checkpoint);
    dtype = saved;
  };
  keep("--dtype", options.dtype, manifest.dtype);
  keep("--optimizer-state", options.memory.state_dtype, manifest.state_dtype);
  return options;
}

void check_steps_remain(const Options& options, const Checkpoint& checkpoint) {
  const Manifest& manifest = checkpoint.manifest;
  if (options.epochs && options.schedule.steps < manifest.step) {
    fail("--resume: --epochs is {}, but {} is past that", *options.epochs,
         checkpoint.folder.string());
  }
  if (options.schedule.steps < manifest.step) {
    fail("--resume: --steps is {}, but {} is past that", options.schedule.steps,
         checkpoint.folder.string());
  }
  if (options.stop_after && *options.stop_after <= manifest.step) {
    fail("--resume: --stop-after is {}, but {} has got that far", *options.stop_after,
         checkpoint.folder.string());
  }
}

std::vector<std::string> changed_flags(const Options& options, const Manifest& manifest) {
  std::vector<std::string> changes;
  for (const auto& [flag, value] : training_flags(options)) {
    const auto saved = manifest.flags.find(flag);
    if (saved == manifest.flags.end() || saved->second == value) continue;
    changes.push_back(formatted("--{} {} (was {})", flag, value, saved->second));
  }
  return changes;
}

}  // namespace trainer
