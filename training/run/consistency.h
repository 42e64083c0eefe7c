// The settings that must not differ between the ranks of a job, or between a run and its resume.
#pragma once

#include "run/job.h"

namespace trainer {

// The manifest's `flags`.
Settings recorded_flags(const Job& job);

// Checksums the data, the starting weights and the tokenizer, and checks that all ranks have the
// same. It reads the weights in full.
void identify_inputs(Job& job, Team& team, const std::function<void()>& on_progress);

// These throw a SharedError that names a setting in which two ranks differ.
void check_ranks_agree(const Job& job, Team& team);
void check_plans_agree(const Job& job, Team& team);

// Takes the flags that were not given from the checkpoint. Refuses, by name, any setting that would
// make this a different run.
void restore_options(Job& job);

// Refuses a resume that would end before its checkpoint.
void check_steps_remain(const Options& options, const Checkpoint& checkpoint);

}  // namespace trainer
