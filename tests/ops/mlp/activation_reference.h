// The activations of a gate, each with its slope.
#pragma once

#include <array>
#include <numbers>

#include "support/number.h"

namespace stepfuse::test {

inline std::array<Ref, 2> ValueAndSlope(stepfuse_activation activation, double a) {
  if (activation == STEPFUSE_ACTIVATION_SILU) {
    const double s = 1 / (1 + std::exp(-a));
    return {a * s, s + a * s * (Ref(1) - s)};
  }
  const double k = std::sqrt(2 / std::numbers::pi);
  if (activation == STEPFUSE_ACTIVATION_GELU) {
    const Ref below = (Ref(1) + std::erf(a / std::numbers::sqrt2)) / 2;
    return {a * below, below + a * k * std::exp(-a * a / 2) / 2};
  }
  const double t = std::tanh(k * (a + 0.044715 * a * a * a));
  const Ref below = (Ref(1) + t) / 2;
  // 1 - t^2 is not counted as cancelling, which would excuse any slope at a large gate.
  return {a * below, below + a * (1 - t * t) * k * (1 + 0.134145 * a * a) / 2};
}

}  // namespace stepfuse::test
