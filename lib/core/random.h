// Counter-based random bits: a pure function of a key and an element's index, so that results do
// not depend on the device, the launch or how a tensor is split.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"

namespace stepfuse {

// SplitMix64's output at position `index` of the stream that starts at `key`. Streams are offsets
// into one sequence, so make a key from a small seed with random_key.
STEPFUSE_HOST_DEVICE uint64_t random_bits(uint64_t key, uint64_t index) {
  uint64_t bits = key + index * 0x9e3779b97f4a7c15ULL;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31);
}

// Keeps operators that are given one seed from drawing the same bits.
enum class RandomUse : uint64_t { kFill = 1, kRounding = 2, kOptimizer = 3 };

STEPFUSE_HOST_DEVICE uint64_t random_key(uint64_t seed, RandomUse use) {
  return random_bits(random_bits(seed, 1), static_cast<uint64_t>(use));
}

// One of the two nearest bf16 values, picked by the low 16 bits of `noise` so that the mean is
// `value`.
STEPFUSE_HOST_DEVICE float round_to_bf16_stochastically(float value, uint64_t noise) {
  const uint32_t bits = bit_cast<uint32_t>(value) + (static_cast<uint32_t>(noise) & 0xffffU);
  return std::isnan(value) ? value : bit_cast<float>(bits & 0xffff0000U);
}

}  // namespace stepfuse
