#pragma once

#include <algorithm>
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

// The command line, checked, with every default that does not depend on the device filled in.
struct Options {
  std::string model;
  bool model_is_preset = false;
  std::string data;
  bool shuffle = true;
  int64_t ignored_token = -1;  // -1: none
  BatchShape batch;

  std::string validation_data;
  std::optional<int64_t> validate_every;
  std::optional<int64_t> validation_sequences;

  std::optional<stepfuse_backend> backend;
  std::optional<DType> dtype;
  bool fp8 = false;
  MemoryLimits memory;  // the budget is --memory-budget's, and knows nothing of the device

  Schedule schedule{.steps = 200, .final_ratio = 0.1};
  std::optional<double> epochs;         // settles the steps, once the data is open
  std::optional<int64_t> warmup_steps;  // as given
  AdamWSettings adamw;
  int64_t seed = 0;
  bool deterministic = false;
  bool check_attention = false;

  TeamOptions team;  // on_gpu is for the caller to settle
  std::optional<int> projected_ranks;
  std::optional<DType> reduce_dtype;
  std::optional<StreamRole> debug_delay;

  std::string output;
  bool no_save = false;
  bool overwrite = false;
  bool resume = false;
  int64_t save_every = 0;    // 0: not by steps
  double save_minutes = 15;  // 0: not by the clock
  int64_t keep_checkpoints = 2;
  std::optional<int64_t> stop_after;
  std::string metrics;
  bool dry_run = false;
  bool poison_memory = false;
  bool profile = false;

  std::string options_file;
  std::vector<std::string> arguments;  // the file's, and then those that were given
  std::set<std::string> given;         // the flags among them

  [[nodiscard]] bool gave(const std::string& flag) const { return given.contains(flag); }
  [[nodiscard]] int64_t last_step() const {
    return std::min(schedule.steps, stop_after.value_or(schedule.steps));
  }
  // With no --output, into a fresh folder.
  [[nodiscard]] bool saves() const {
    return !output.empty() || !(data.empty() || no_save || projected_ranks);
  }
  // The warm-up follows, unless it was given.
  void set_steps(int64_t steps);
};

class UsageError : public Error {
 public:
  using Error::Error;
};

// Returns nothing if it has answered --help or --version.
std::optional<Options> parse_options(int argc, const char* const* argv);

// The same command line, with these arguments before it, so that its own win.
Options with_defaults(const Options& options, std::vector<std::string> defaults);

}  // namespace trainer
