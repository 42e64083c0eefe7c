// A running logsumexp, for softmax and the losses.
#pragma once

#include <cmath>
#include <limits>
#include <span>

#include "core/arithmetic.h"
#include "core/dtype.h"

namespace stepfuse {

// weight * distance from a maximum, where no weight leaves nothing of an infinite distance.
STEPFUSE_HOST_DEVICE float weigh(float weight, float distance) {
  return weight == 0 ? 0 : weight * distance;
}

// A backward pass finds the softmax as exp(z - lse). Where lse is large, rounding it to fp32 has
// lost some or all of the logarithm in it, so the row must be summed again. Below these bounds, a
// probability is off by at most 2^-18 of itself in fp32, and 2^-15 in 16 bits.
STEPFUSE_HOST_DEVICE bool is_coarse(float lse, DType dtype) {
  return fabsf(lse) >= (dtype == DType::kF32 ? 128 : 1024);
}

// Stands for max + log(sum). Starting from the lowest finite float, not -inf, lets any stretch of
// -inf add 0 rather than NaN.
struct LogSumExp {
  float max = std::numeric_limits<float>::lowest();
  float sum = 0;

  STEPFUSE_HOST_DEVICE float value() const { return max + logf(sum); }
  // What a rounded value() lacks.
  STEPFUSE_HOST_DEVICE float beyond(float rounded) const { return (max - rounded) + logf(sum); }

  // Restates the sum against a maximum that is at least `candidate`.
  STEPFUSE_HOST_DEVICE void raise_max(float candidate) {
    const float raised = fmaxf(max, candidate);
    sum *= fast_exp(max - raised);
    max = raised;
  }

  STEPFUSE_HOST_DEVICE static LogSumExp merge(LogSumExp a, LogSumExp b) {
    const bool a_leads = a.max >= b.max;
    const LogSumExp high = a_leads ? a : b;
    const LogSumExp low = a_leads ? b : a;
    return {high.max, high.sum + low.sum * fast_exp(low.max - high.max)};
  }

  // Of a whole row on the host, summed in double.
  static LogSumExp of(std::span<const float> values) {
    LogSumExp result;
    for (const float value : values) result.max = value > result.max ? value : result.max;
    double total = 0;
    for (const float value : values) total += std::exp(value - result.max);
    result.sum = static_cast<float>(total);
    return result;
  }
};

}  // namespace stepfuse
