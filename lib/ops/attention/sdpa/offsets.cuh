#pragma once

#include "ops/attention/sdpa/op.h"

namespace stepfuse::sdpa {

// The whole block calls.
__device__ __forceinline__ bool has_sound_offsets(const Attention& op) {
  bool is_sound = true;
  for (int document = threadIdx.x; document < op.documents; document += blockDim.x) {
    is_sound &= op.is_sound(document);
  }
  return __syncthreads_and(is_sound) != 0;
}

}  // namespace stepfuse::sdpa
