#pragma once

#include <stepfuse/activation.h>

#include "core/arguments.h"
#include "core/call.h"

namespace stepfuse {

struct SwiGlu {
  int64_t rows = 0;
  int64_t width = 0;
  Rows gate;
  Rows up;
  float gate_multiplier = 1;
  float down_multiplier = 1;
  Rows y;

  // The activation of one gate value, times down_multiplier, and its derivative.
  struct Activation {
    float value;
    float slope;
  };

  STEPFUSE_HOST_DEVICE Activation activate(float gate_value) const {
    const float u = gate_multiplier * gate_value;
    const float sigmoid = fast_reciprocal(1 + fast_exp(-u));
    const float silu = u * sigmoid;
    return {down_multiplier * silu,
            down_multiplier * gate_multiplier * (sigmoid + silu * (1 - sigmoid))};
  }
};

struct SwiGluForward : SwiGlu {
  static stepfuse_swiglu_forward_args defaults();
  static SwiGluForward parse(const stepfuse_swiglu_forward_args& args, Arguments& check);
};

struct SwiGluBackward : SwiGlu {
  Rows dy;
  Rows dgate;
  Rows dup;

  static stepfuse_swiglu_backward_args defaults();
  static SwiGluBackward parse(const stepfuse_swiglu_backward_args& args, Arguments& check);
};

void run(CpuCall call, const SwiGluForward& op);
void run(CpuCall call, const SwiGluBackward& op);
void run(CudaCall call, const SwiGluForward& op);
void run(CudaCall call, const SwiGluBackward& op);

}  // namespace stepfuse
