// The settings that must not differ between the ranks of a job, or between a run and its resume.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "cli/options.h"
#include "run/job_data.h"

namespace trainer {

// The flags that a checkpoint records.
Settings training_flags(const Options& options);

// The manifest's `data` key.
std::string data_fingerprint(const JobData& data);

// What tells the data, the starting weights and the tokenizer from others, wherever they lie.
Settings identities_of(const JobData& data, const ModelSource& model,
                       const std::function<void()>& on_progress);

// Throws a SharedError that names a setting on which two ranks differ.
void check_ranks_agree(Team& team, const Options& options, const ModelConfig& config,
                       const JobData& data);
void check_identities_agree(Team& team, const Settings& identities);

// The same for what each rank chose to fit its memory, which different GPUs could make differ.
void check_plans_agree(Team& team, const MemoryChoices& choices);

// Fills what the command line leaves out from the checkpoint, and refuses by name whatever would
// make this another run.
Options resumed_options(const Options& given, const ModelConfig& config, const JobData& data,
                        const Settings& identities, const Checkpoint& checkpoint);

// Refuses a resume whose end lies behind the checkpoint.
void check_steps_remain(const Options& options, const Checkpoint& checkpoint);

// Such as "--steps 20 (was 12)".
std::vector<std::string> changed_flags(const Options& options, const Manifest& manifest);

}  // namespace trainer
