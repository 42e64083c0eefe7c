// The Hadamard rotation that quantize.h defines.
#pragma once

#include <array>
#include <span>

#include "core/arithmetic.h"

namespace stepfuse {

inline constexpr int kRotatedRun = 256;

// A product that is rounded before anything is added to it.
STEPFUSE_HOST_DEVICE float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// One step of a stage, in place.
STEPFUSE_HOST_DEVICE void rotate_four(float& a, float& b, float& c, float& d) {
  const std::array sums{a + b + c - d, a + b - c + d, a - b + c + d, b - a + c + d};
  a = rounded_product(0.5F, sums[0]);
  b = rounded_product(0.5F, sums[1]);
  c = rounded_product(0.5F, sums[2]);
  d = rounded_product(0.5F, sums[3]);
}

// One stage, over whole runs.
template <size_t kStride>
void rotation_stage(std::span<float> v) {
  for (size_t first = 0; first < v.size(); first += 4 * kStride) {
    for (size_t i = first; i < first + kStride; ++i)
      rotate_four(v[i], v[i + kStride], v[i + 2 * kStride], v[i + 3 * kStride]);
  }
}

}  // namespace stepfuse
