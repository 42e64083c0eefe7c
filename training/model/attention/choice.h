// The steps of make_attention, which take any maker of kernels.
#pragma once

#include <functional>

#include "model/attention/fused_attention.h"

namespace trainer {

using KernelMaker = std::function<FusedKernels(const AttentionRequest&)>;

// Only Hopper's kernels are tested, and elsewhere cuDNN accepts graphs that it cannot run rightly.
bool needs_trial(const AttentionRequest& request, int capability);

// The request's kernels. Throws an Error if they are too large, or need a trial and fail it.
FusedKernels trusted_kernels(const AttentionRequest& request, Device& device,
                             const KernelMaker& make_kernels);

// If making the kernels throws an Error, plain attention, with that as its reason.
std::unique_ptr<Attention> fused_or_plain(const AttentionShape& shape,
                                          const std::function<FusedKernels()>& make_kernels);

}  // namespace trainer
