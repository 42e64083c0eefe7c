#pragma once

#include "cuda/packet.cuh"

namespace stepfuse::cuda {

// A warp adds the product of 16 by 16 and 16 by 8 BF16 values to its sums. Lane 4 g + t gives four
// terms of a's rows g and g + 8, and the same four of b's column g. It has the sums of those rows
// in columns 2 t and 2 t + 1. Which terms a lane gives makes no difference, so they can be
// adjacent.
__device__ __forceinline__ void multiply_add_bf16(float* sums, uint2 upper, uint2 lower, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y));
}

}  // namespace stepfuse::cuda
