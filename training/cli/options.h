#pragma once

#include <optional>
#include <string>

#include "data/batch.h"
#include "optimizer/adamw.h"
#include "optimizer/schedule.h"
#include "step/fit.h"

namespace trainer {

// The command line, checked, with every default that does not depend on the device filled in.
struct Options {
  std::string model;
  std::string data;
  bool shuffle = true;
  BatchShape batch;

  std::optional<stepfuse_backend> backend;
  std::optional<DType> dtype;
  MemoryLimits memory;  // the budget is --memory-budget's, and knows nothing of the device

  Schedule schedule{.steps = 200, .final_ratio = 0.1};
  AdamWSettings adamw;
  int64_t seed = 0;
  bool deterministic = false;

  std::string output;
  bool overwrite = false;
  std::string metrics;
  bool dry_run = false;
  bool poison_memory = false;
};

class UsageError : public Error {
 public:
  using Error::Error;
};

// Returns nothing if it has answered --help or --version.
std::optional<Options> parse_options(int argc, const char* const* argv);

}  // namespace trainer
