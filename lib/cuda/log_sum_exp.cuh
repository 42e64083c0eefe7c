// Feeding a row engine's slots to a running logsumexp.
#pragma once

#include "core/log_sum_exp.h"
#include "cuda/row_engine.cuh"

namespace stepfuse::cuda {

// One rescaling a slot, rather than one an element, keeps this at about one exp an element.
template <class Slot>
__device__ __forceinline__ void add_slot(LogSumExp& lse, const Slot& slot,
                                         const typename Slot::Lanes& z) {
  float largest = z[0];
  slot.each([&](int i) { largest = fmaxf(largest, z[i]); });
  lse.raise_max(largest);
  lse.sum += slot.sum(slot.map([&](int i) { return fast_exp(z[i] - lse.max); }));
}

struct MergeLogSumExp {};

// Finding the maximum first takes one exp in all, rather than one at each step.
__device__ __forceinline__ LogSumExp reduce_lanes(LogSumExp part, int lanes,
                                                  MergeLogSumExp /*how*/) {
  part.raise_max(reduce_lanes(part.max, lanes, [](float a, float b) { return fmaxf(a, b); }));
  return {part.max, reduce_lanes(part.sum, lanes, Add{})};
}

}  // namespace stepfuse::cuda
