// Tries an attention on a tiny batch, against the plain one in fp32.
#pragma once

#include "model/attention/attention.h"

namespace trainer {

// The same heads, and a length that crosses tiles and ends as the run's does.
AttentionShape trial_shape(const AttentionShape& shape);

// `attention` is of a trial shape, and takes bf16. Throws an Error if its output or a gradient is
// off by more than rounding explains. Holds no memory afterwards.
void run_trial(const Attention& attention, stepfuse_backend backend, Device& device);

}  // namespace trainer
