#pragma once

#include <memory>
#include <optional>
#include <string>

#include "checkpoint/output_folder.h"
#include "distributed/collectives.h"
#include "run/exporter.h"
#include "run/job_data.h"
#include "run/merger.h"
#include "run/options.h"
#include "run/target.h"

namespace trainer {

// Everything that a rank decides before it trains. Until train(), nothing is written and no tensor
// is allocated.
struct Job {
  Job(Options& given, const Flags& table) : options(given), flags(table) {}

  Options& options;    // a resume fills in the checkpoint's flags
  const Flags& flags;  // bound to `options`
  ModelSource model;
  JobData data;
  // Checksums of the inputs. A single rank that saves nothing leaves them empty.
  Settings identities;
  std::string data_fingerprint;
  ModelExtras export_files;              // all of DIR/model but the weights
  ModelExtras adapter_files;             // and of DIR/adapter
  DType export_dtype = kF32;             // of DIR/model
  std::unique_ptr<OutputFolder> output;  // with --export, a folder in DIR/exports
  std::optional<Checkpoint> resumed;
  Target target;
  std::unique_ptr<Collectives> collectives;  // null with one rank
  StepSettings settings;
  std::unique_ptr<Attention> attention;
  size_t budget_bytes = 0;  // the least of all ranks
  FittedStep fitted;
  std::optional<Exporter> exporter;
  std::optional<Merger> merger;  // with --merge

  [[nodiscard]] RunPosition start() const {
    return resumed ? RunPosition{resumed->manifest.step, resumed->manifest.next_sequence}
                   : RunPosition();
  }
};

// Every rank calls these three, in order.
// Opens and checks the model, the data, the output folder and the device.
void prepare(Job& job, Team& team);
void plan_memory(Job& job, Team& team);
// Runs the steps and saves checkpoints. Exports the result, unless the run stops early.
void train(Job& job, Team& team);

}  // namespace trainer
