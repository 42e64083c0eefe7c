#include "run/consistency.h"

#include "checkpoint/together.h"
#include "common/checksum.h"
#include "formats/json.h"
#include "model/families/config_file.h"

namespace trainer {
namespace {

std::string identity_of(const DataPart& part) {
  return part.corpus ? part.corpus->identity() : "not given";
}

// These two key the values by the names that messages use.
Settings named(const Settings& identities) {
  Settings settings;
  for (const auto& [key, value] : identities) {
    settings[key == "tokenizer" ? "the model's tokenizer" : "--" + key] = value;
  }
  return settings;
}

Settings named(const ModelConfig& config) {
  Settings settings;
  for (const auto& [key, value] : config_values(config)) settings["the model's " + key] = value;
  return settings;
}

void require_agreement(Team& team, const Settings& own) {
  const std::vector<std::string> all = team.exchange(Json(own).dump());
  const Settings first = Json::parse(all.front());
  for (size_t rank = 1; rank < all.size(); ++rank) {
    const Json other = Json::parse(all[rank]);
    for (const auto& [name, value] : first) {
      const std::string others = other.value(name, "not given");
      if (others == value) continue;
      throw SharedError("the ranks' settings differ: {} is {} on rank 0, but {} on rank {}", name,
                        value, others, rank);
    }
  }
}

// Compares the settings that both have.
void require_same(const Settings& given, const Settings& saved, const Checkpoint& checkpoint) {
  for (const auto& [name, value] : given) {
    if (!saved.contains(name) || saved.at(name) == value) continue;
    fail("--resume: {} is {}, but {} was saved with {}; give the same again, or start a new run",
         name, value, checkpoint.folder.string(), saved.at(name));
  }
}

// What the manifest says of each flag, by the flag's key.
Settings saved_flags(const Manifest& manifest) {
  Settings saved = manifest.flags;
  saved["dtype"] = dtype_name(manifest.dtype);
  saved["optimizer-state"] = dtype_name(manifest.state_dtype);
  if (const auto& lora = manifest.lora) {
    saved["lora-rank"] = formatted("{}", lora->rank);
    saved["lora-alpha"] = formatted("{}", lora->alpha);
    saved["lora-targets"] = lora_targets_text(lora->targets);
  }
  return saved;
}

}  // namespace

Settings recorded_flags(const Job& job) {
  Settings settings;
  for (const Flag& flag : job.flags) {
    if ((flag.roles & kRecorded) != 0) settings[flag.key()] = flag.value.text();
  }
  return settings;
}

void identify_inputs(Job& job, Team& team, const std::function<void()>& on_progress) {
  const DataPart& data = job.data.training_part;
  job.identities = {
      {"data", identity_of(data)},
      {"model", job.model.identity(on_progress)},
      {"tokenizer", data.survey.inputs > 0 ? job.model.tokenizer.identity() : "none"}};
  job.data_fingerprint = data.corpus ? fingerprint(data.corpus->file().bytes()) : "random tokens";
  require_agreement(team, named(job.identities));
}

void check_ranks_agree(const Job& job, Team& team) {
  const Options& options = job.options;
  // Machines may have the same files at different paths.
  Settings settings{{"--model", options.model_is_preset ? options.model : "a folder"},
                    {"--data", identity_of(job.data.training_part)},
                    {"--validation-data", identity_of(job.data.validation_part)},
                    {"--output", options.output.empty() ? "not given" : "given"},
                    {"--device", options.team.on_gpu ? "cuda" : "cpu"}};
  for (const Flag& flag : job.flags) {
    if (flag.roles != kLocal) settings[flag.name] = flag.value.text();
  }
  settings.merge(named(job.model.config));
  require_agreement(team, settings);
}

// Ranks on different GPUs could fit the step to their memory in different ways.
void check_plans_agree(const Job& job, Team& team) {
  const MemoryChoices& choices = job.fitted.choices;
  require_agreement(team,
                    {{"the choice of --optimizer-state", dtype_name(choices.state_dtype)},
                     {"the choice of --grad-accum-dtype", dtype_name(choices.accumulator_dtype)},
                     {"the choice of --keep-gathered", choices.keep_gathered ? "on" : "off"}});
}

void restore_options(Job& job) {
  Options& options = job.options;
  const Checkpoint& checkpoint = *job.resumed;
  const Manifest& manifest = checkpoint.manifest;
  const Settings model = named(job.model.config);
  const Settings saved_model = named(checkpoint.config);
  // First, since another family differs in many details.
  require_same({*model.find("the model's model_type")}, saved_model, checkpoint);
  require_same(model, saved_model, checkpoint);
  require_same({{"--data", job.data_fingerprint}}, {{"--data", manifest.data}}, checkpoint);
  require_same(named(job.identities), named(manifest.identities), checkpoint);

  if (const auto flag = options.lora_flag(); flag && !manifest.lora) {
    fail("--resume: {} is given, but {} was saved without LoRA; leave it out, or start a new run",
         *flag, checkpoint.folder.string());
  }

  Settings saved = saved_flags(manifest);
  if (options.epochs) saved.erase("steps");
  // A precision that is asked for replaces the checkpoint's.
  if (options.precision != &kDense) {
    for (const Precision* precision : kPrecisions) saved.erase(std::string(precision->flag + 2));
  }
  // A new --save-every turns timed checkpoints off, as it does in a new run.
  if (options.save_every > 0 && (!saved.contains("save-every") || saved.at("save-every") == "0")) {
    saved.erase("save-minutes");
  }

  for (const Flag& flag : job.flags) {
    if ((flag.roles & (kRecorded | kFixed)) == 0) continue;
    if (flag.name.starts_with("--lora-") && !manifest.lora) continue;
    const bool fixed = (flag.roles & kFixed) != 0;
    const auto value = saved.find(flag.key());
    if (value == saved.end()) {
      if (fixed) fail("{} records no {}", checkpoint.folder.string(), flag.name);
    } else if (!options.gave(flag.name) || (fixed && flag.value.text() == "auto")) {
      flag.set(value->second);
      options.given.insert(flag.name);
    } else if (fixed) {
      require_same({{flag.name, flag.value.text()}}, {{flag.name, value->second}}, checkpoint);
    }
  }
  options.complete();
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

}  // namespace trainer
