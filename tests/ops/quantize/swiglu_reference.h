// SwiGLU in both directions, for the operators that quantise its results.
#pragma once

#include "ops/mlp/activation_reference.h"
#include "support/op_tester.h"

namespace stepfuse::test {

struct SwiGlu {
  Refs y;
  Refs dgate_up;

  SwiGlu(const OpTester& test, const Tensor& gate_up, const Tensor& upstream) {
    const int64_t width = Width(gate_up) / 2;
    const Values inputs = test.Before(gate_up), dy = test.BeforeOr(upstream, Count(gate_up) / 2, 0);
    dgate_up.resize(inputs.size());
    for (int64_t i = 0; i < std::ssize(dy); ++i) {
      const int64_t gate = i + i / width * width, up = gate + width;
      const auto [value, slope] = ValueAndSlope(STEPFUSE_ACTIVATION_SILU, inputs[gate]);
      y.push_back(value * inputs[up]);
      dgate_up[gate] = slope * inputs[up] * dy[i];
      dgate_up[up] = value * dy[i];
    }
  }
};

}  // namespace stepfuse::test
