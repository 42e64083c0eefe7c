#pragma once

#include "device/executor.h"
#include "model/saved.h"

namespace trainer {

// y = silu(gate) * up, where each row of the input holds gate and then up. y is never kept, since
// the backward kernel can write it again for almost nothing.
struct SwiGlu {
  Activation* gate_up;
};

Buffer swiglu_forward(Executor& executor, const Tensor& gate_up);
// In place: gate_up becomes its own gradient, and dy becomes y.
void swiglu_backward(Executor& executor, const Tensor& gate_up, const Tensor& dy);

}  // namespace trainer
