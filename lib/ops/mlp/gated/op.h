// SwiGLU and GeGLU, which differ only in the activation of their gate.
#pragma once

#include <stepfuse/activation.h>

#include <cmath>
#include <numbers>
#include <variant>

#include "core/arguments.h"
#include "core/call.h"

namespace stepfuse {

// The activation of one gate value, and its derivative.
struct Activated {
  float value;
  float slope;
};

struct Silu {
  float gate_multiplier = 1;
  float down_multiplier = 1;

  STEPFUSE_HOST_DEVICE Activated operator()(float gate) const {
    const float u = gate_multiplier * gate;
    const float sigmoid = fast_reciprocal(1 + fast_exp(-u));
    const float silu = u * sigmoid;
    return {down_multiplier * silu,
            down_multiplier * gate_multiplier * (sigmoid + silu * (1 - sigmoid))};
  }
};

struct ExactGelu {
  STEPFUSE_HOST_DEVICE Activated operator()(float gate) const {
    constexpr float kInverseRoot2 = std::numbers::sqrt2_v<float> / 2;
    const float below = 0.5F + 0.5F * erff(gate * kInverseRoot2);
    const float density =
        kInverseRoot2 * std::numbers::inv_sqrtpi_v<float> * fast_exp(-0.5F * gate * gate);
    return {gate * below, below + gate * density};
  }
};

// (1 + tanh(z)) / 2 is sigmoid(2z), which takes one exponential and does not cancel.
struct TanhGelu {
  STEPFUSE_HOST_DEVICE Activated operator()(float gate) const {
    constexpr float kLinear = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
    constexpr float kCubic = kLinear * 0.044715F;
    // The sigmoid is 0 or 1 long before this limit, which keeps the slope from 0 times infinity.
    const float square = fminf(gate * gate, 400);
    const float sigmoid = fast_reciprocal(1 + fast_exp(-gate * (kLinear + kCubic * square)));
    const float value = gate * sigmoid;
    return {value, sigmoid + value * (1 - sigmoid) * (kLinear + 3 * kCubic * square)};
  }
};

using Activation = std::variant<Silu, ExactGelu, TanhGelu>;

// The width of each half.
int64_t gated_width(const Tensor& gate_up);

struct GatedForward {
  int64_t rows = 0;
  int64_t width = 0;
  Rows gate;
  Rows up;
  Rows y;
};

struct GatedBackward : GatedForward {
  Rows dy;
  Rows dgate;
  Rows dup;
};

void run(CpuCall call, const GatedForward& op, const Activation& activation);
void run(CpuCall call, const GatedBackward& op, const Activation& activation);
void run(CudaCall call, const GatedForward& op, const Activation& activation);
void run(CudaCall call, const GatedBackward& op, const Activation& activation);

}  // namespace stepfuse
