// How long a run is, in sequences and in steps, where that follows from its data.
#pragma once

#include "run/job_data.h"

namespace trainer {

// The default --seq-len, or a shorter one if so few documents would otherwise make few updates.
int64_t seq_len_for(const JobData& data, const Options& options, int ranks);

// For --epochs, the first step by which a run that is at `start` will have made so many passes.
// With no length given, enough steps for a few passes and for the optimizer to act.
int64_t steps_for(const Dataset& training, const Options& options, const RunPosition& start,
                  int ranks);

}  // namespace trainer
