#include "run/options.h"

#include <strings.h>

#include <filesystem>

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
  for (const char* name : {"model", "checkpoints"}) {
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

}  // namespace

void Options::set_steps(int64_t steps) {
  schedule.steps = steps;
  if (!gave("--warmup-steps")) schedule.warmup_steps = steps / 10;
}

void Options::complete() {
  if (model.empty()) throw UsageError("--model is required");
  model_is_preset = names_a_preset(*this);
  const bool tiny = model_is_preset && model == "tiny";
  if (!gave("--seq-len")) batch.seq_len = tiny ? 128 : 2048;
  if (!gave("--batch-size")) batch.batch_size = tiny ? 8 : 1;
  if (!gave("--lr")) schedule.peak = tiny ? 1e-3 : model_is_preset ? 3e-4 : 2e-5;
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
