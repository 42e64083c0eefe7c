// The arithmetic that is fused into quantising.
#pragma once

#include <array>

#include "ops/mlp/gated/op.h"

namespace stepfuse {

// A formula takes an element of each input to one of each result, and zeros to zeros. Its first
// kParts results lie side by side in one matrix. Any other is a matrix of its own.

struct Unchanged {
  static constexpr int kInputs = 1, kResults = 1, kParts = 1;

  STEPFUSE_HOST_DEVICE static std::array<float, 1> of(const std::array<float, 1>& x) { return x; }
};

// A norm's last step: the normalised value, times its gain.
struct Gain {
  static constexpr int kInputs = 2, kResults = 1, kParts = 1;
  float offset = 0;

  STEPFUSE_HOST_DEVICE std::array<float, 1> of(const std::array<float, 2>& inputs) const {
    const auto [normalized, weight] = inputs;
    return {normalized * (offset + weight)};
  }
};

struct SwiGluResult {
  static constexpr int kInputs = 2, kResults = 1, kParts = 1;

  STEPFUSE_HOST_DEVICE static std::array<float, 1> of(const std::array<float, 2>& inputs) {
    const auto [gate, up] = inputs;
    return {Silu{}(gate).value * up};
  }
};

// dgate, dup and y.
struct SwiGluGradients {
  static constexpr int kInputs = 3, kResults = 3, kParts = 2;

  STEPFUSE_HOST_DEVICE static std::array<float, 3> of(const std::array<float, 3>& inputs) {
    const auto [gate, up, dy] = inputs;
    const Activated f = Silu{}(gate);
    return {dy * up * f.slope, dy * f.value, f.value * up};
  }
};

}  // namespace stepfuse
