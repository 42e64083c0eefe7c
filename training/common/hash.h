// Keyed randomness. Nothing in the trainer keeps a generator's state, so nothing depends on the
// order in which draws are made.
#pragma once

#include <cstdint>

namespace trainer {

// The SplitMix64 finaliser.
constexpr uint64_t scramble(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31U);
}

constexpr uint64_t keyed_hash(uint64_t key, uint64_t value) {
  return scramble(scramble(key) ^ value);
}

enum class Randomness : uint8_t {
  kWeights,
  kData,
  kOptimizerRounding,
  kGradientRounding,
  kAdapters,
  kExportRounding
};

// Gives each use of the run's seed a sequence of its own.
constexpr uint64_t seed_for(Randomness use, uint64_t seed) {
  return keyed_hash(seed, static_cast<uint64_t>(use));
}

}  // namespace trainer
