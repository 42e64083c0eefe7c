#pragma once

#include "device/executor.h"
#include "model/saved.h"

namespace trainer {

// y = silu(gate) * up, where each row of the input holds gate and then up. The backward kernel can
// write y again for almost nothing.
struct SwiGlu {
  Activation* gate_up;
};

Buffer swiglu_forward(Executor& executor, const Tensor& gate_up);
// In place: gate_up becomes its own gradient. `y` is optional, and may be dy.
void swiglu_backward(Executor& executor, const Tensor& gate_up, const Tensor& dy, const Tensor& y);

}  // namespace trainer
