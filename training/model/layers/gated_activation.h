#pragma once

#include "device/executor.h"
#include "model/saved.h"
#include "model/spec.h"

namespace trainer {

// y = act(gate) * up, where each row of the input holds gate and then up. The backward kernel can
// write y again for almost nothing.
struct GatedActivation {
  GateKind kind;
  Activation* gate_up;
};

Buffer gated_forward(Executor& executor, GateKind kind, const Tensor& gate_up);
// In place: gate_up becomes its own gradient. `y` is optional, and may be dy.
void gated_backward(Executor& executor, GateKind kind, const Tensor& gate_up, const Tensor& dy,
                    const Tensor& y);

}  // namespace trainer
