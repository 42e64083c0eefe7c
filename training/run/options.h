#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "data/batch.h"
#include "distributed/team.h"
#include "optimizer/adamw.h"
#include "optimizer/schedule.h"
#include "step/fit.h"

namespace trainer {

inline constexpr int64_t kMaxMicroBatchTokens = 1 << 24;
inline constexpr int64_t kMaxStepTokens = 1 << 26;
inline constexpr double kMaxSteps = 1e9;
inline constexpr const char* kBestStep = "best";

// As --lora-targets takes them, in the order of a block's layers.
std::string lora_targets_text(const std::set<std::string>& targets);

// What the user asked for. The table in cli/flags.cpp gives each field's meaning and default.
struct Options {
  std::string model;
  bool model_is_preset = false;
  std::string data;
  bool no_shuffle = false;
  int64_t ignored_token = 0;
  BatchShape batch;

  std::optional<int64_t> lora_rank;
  double lora_alpha = 0;
  std::set<std::string> lora_targets;
  bool merge = false;
  std::string base_name;

  std::string validation_data;
  std::optional<int64_t> validate_every;
  std::optional<int64_t> validation_sequences;

  std::optional<stepfuse_backend> backend;
  std::optional<DType> dtype;
  const Precision* precision = &kDense;
  MemoryLimits memory;  // the budget is not yet limited to the device's free memory

  Schedule schedule;
  std::optional<double> epochs;  // converted to steps once the data is open
  AdamWSettings adamw;
  int64_t seed = 0;
  bool deterministic = false;
  bool check_attention = false;

  TeamOptions team;  // main() sets on_gpu
  std::optional<int> projected_ranks;
  std::optional<DType> reduce_dtype;
  std::optional<StreamRole> debug_delay;

  std::string output;
  bool no_save = false;
  bool overwrite = false;
  bool resume = false;
  int64_t save_every = 0;
  double save_minutes = 0;
  int64_t keep_checkpoints = 0;
  bool keep_best = false;
  std::optional<int64_t> stop_after;
  std::string exported;  // a step, kBestStep, or empty for a run that trains
  std::optional<DType> export_dtype;
  std::string metrics;
  bool dry_run = false;
  bool poison_memory = false;
  bool profile = false;

  std::set<std::string> given;  // flags from the command line, the options file or a checkpoint

  [[nodiscard]] bool gave(const std::string& flag) const { return given.contains(flag); }
  [[nodiscard]] int64_t last_step() const {
    return std::min(schedule.steps, stop_after.value_or(schedule.steps));
  }
  [[nodiscard]] std::optional<LoraSpec> lora() const {
    if (!lora_rank) return std::nullopt;
    return LoraSpec{*lora_rank, lora_alpha, lora_targets};
  }
  // The first flag in effect that only a run with LoRA takes.
  [[nodiscard]] std::optional<std::string> lora_flag() const;
  // Whether --model is DIR/model of --output.
  [[nodiscard]] bool model_is_own_export() const;
  // A run with --data but no --output saves into a new folder.
  [[nodiscard]] bool saves() const {
    return !output.empty() || !(data.empty() || no_save || projected_ranks);
  }
  // Also sets the warm-up, unless that was given.
  void set_steps(int64_t steps);
  // Fills in the defaults that depend on other flags, and checks the flags against each other.
  void complete();
};

// What a run does with a flag besides obeying it. Every role but kLocal implies kAgreed.
enum FlagRole : uint8_t {
  kLocal = 0,     // ranks may differ in it
  kAgreed = 1,    // all ranks must have the same value
  kRecorded = 2,  // saved in the manifest's `flags`, from which a resume takes it unless given
  kFixed = 4,     // a resume takes the checkpoint's value, and refuses another
};

// A field of an Options, as text that loses no precision.
struct FlagValue {
  std::string type;                             // as --help shows it; empty for a switch
  std::function<void(const std::string&)> set;  // throws an Error if the text is not valid
  std::function<std::string()> text;
};

// A row of the flag table.
struct Flag {
  std::string name;
  FlagValue value;
  std::string default_text;  // empty if there is no default, or it depends on other flags
  int roles = kLocal;
  std::string help;
  std::string heading{};
  std::vector<std::string> excludes{};  // earlier flags
  std::string needs{};                  // an earlier flag

  // Its name in an options file or a manifest.
  [[nodiscard]] std::string key() const { return name.substr(2); }
  // Throws a UsageError that names the flag if the text is not valid.
  void set(const std::string& text) const;
};

using Flags = std::vector<Flag>;

}  // namespace trainer
