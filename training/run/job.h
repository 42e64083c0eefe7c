#pragma once

#include <memory>
#include <optional>
#include <string>

#include "checkpoint/output_folder.h"
#include "cli/options.h"
#include "distributed/collectives.h"
#include "run/job_data.h"
#include "run/target.h"

namespace trainer {

// All that a rank settles before it trains. Nothing has been written, and no tensor allocated.
struct Job {
  Options options;  // with a resumed checkpoint's flags filled in
  ModelSource model;
  JobData data;
  // Empty for one rank that saves nothing.
  Settings identities;
  std::string data_fingerprint;
  ModelExtras export_files;  // all of DIR/model but the weights
  std::unique_ptr<OutputFolder> output;
  std::optional<Checkpoint> resumed;
  Target target;
  std::unique_ptr<Collectives> collectives;  // null with one rank
  StepSettings settings;
  std::unique_ptr<Attention> attention;
  FittedStep fitted;

  [[nodiscard]] RunPosition start() const {
    return resumed ? RunPosition{resumed->manifest.step, resumed->manifest.next_sequence}
                   : RunPosition();
  }
};

// Fills in a job from its options: checks every input, plans memory and prints the summary.
void prepare(Job& job, Team& team);

}  // namespace trainer
