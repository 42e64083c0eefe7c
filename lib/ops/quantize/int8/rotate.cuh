// A warp rotates a run of 256 values on its tensor cores, and quantises it.
//
// Each lane holds eight adjacent values. Seen as 16 by 16, the run is multiplied by a Hadamard
// matrix from the left, which is two stages of the rotation. The product's registers, read as an
// operand again, are its transpose, so the same step does the other two and puts everything back.
#pragma once

#include "cuda/reduce.cuh"
#include "ops/quantize/int8/op.h"

namespace stepfuse::cuda {

inline constexpr int kHeld = kLanes<BF16>;  // by a lane
using Held = Floats<kHeld>;

// Which eight values of a run this lane holds. The order makes the layout of mma's operands split
// an index into its base-4 digits, which are what the stages act on.
__device__ __forceinline__ int place_in_run() {
  const int lane = threadIdx.x % kWarp;
  return (lane >> 2 & 1) | (lane & 3) << 1 | (lane & 24);
}

class Rotator {
 public:
  __device__ Rotator() {
    const int lane = threadIdx.x % kWarp;
    // An entry is negative where its row and column differ by 3 in just one of two digits. A
    // lane's place in the matrix gives one digit of each, and the low bit of the row's other.
    const uint32_t quarters = (lane / 8 ^ lane) % 4 == 3 ? 0xbe80be80 : 0x3e803e80;
    const uint32_t flipped = quarters ^ (lane / 4 % 2 == 0 ? 0x80000000 : 0x8000);
    // If the compiler could see that words are equal, it would keep two registers, and
    // copy them into four adjacent ones for every product.
    hadamard_ = {quarters, flipped, __shfl_sync(kWholeWarp, flipped, lane),
                 __shfl_sync(kWholeWarp, quarters, lane)};
  }

  // The whole warp must call.
  __device__ __forceinline__ Held operator()(Packet run) const {
    return two_stages(pack<BF16>(two_stages(run)));
  }

 private:
  __device__ __forceinline__ Held two_stages(Packet run) const {
    Held v;
    multiply(run.x, run.y, v[0], v[1], v[4], v[5]);
    multiply(run.z, run.w, v[2], v[3], v[6], v[7]);
    return v;
  }

  // Volatile, because a kernel that rotates twice does so to save the registers.
  __device__ __forceinline__ void multiply(uint32_t b0, uint32_t b1, float& d0, float& d1,
                                           float& d2, float& d3) const {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%10, %10, %10, %10};"
        : "=f"(d0), "=f"(d1), "=f"(d2), "=f"(d3)
        : "r"(hadamard_.x), "r"(hadamard_.y), "r"(hadamard_.z), "r"(hadamard_.w), "r"(b0), "r"(b1),
          "f"(0.0F));
  }

  Packet hadamard_;
};

__device__ __forceinline__ float largest_magnitude(const Held& values, float so_far = 0) {
  unrolled<kHeld>([&](int i) { so_far = MaxOrNaN{}(so_far, fabsf(values[i])); });
  return so_far;
}

// As bits, which order as magnitudes do, with NaN the largest.
__device__ __forceinline__ unsigned warp_maximum(float magnitude) {
  return __reduce_max_sync(kWholeWarp, __float_as_uint(magnitude));
}

__device__ __forceinline__ uint2 quantized(const Held& values, float reciprocal) {
  const auto four_from = [&](int first) {
    const auto bits = [&](int i) {
      return __float_as_uint(fmaf(values[first + i], reciprocal, kRoundingShift));
    };
    return __byte_perm(__byte_perm(bits(0), bits(1), 0x40), __byte_perm(bits(2), bits(3), 0x40),
                       0x5410);
  };
  return {four_from(0), four_from(4)};
}

}  // namespace stepfuse::cuda
