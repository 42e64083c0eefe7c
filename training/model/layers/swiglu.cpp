#include "model/layers/swiglu.h"

namespace trainer {

Buffer swiglu_forward(Executor& executor, const Tensor& gate_up) {
  Buffer y = executor.arena().allocate(gate_up.dtype, {gate_up.shape[0], gate_up.shape[1] / 2});
  auto args = default_args<stepfuse_swiglu_forward_args>();
  args.gate_up = gate_up;
  args.y = y;
  executor.run(args);
  return y;
}

void swiglu_backward(Executor& executor, const Tensor& gate_up, const Tensor& dy, const Tensor& y) {
  auto args = default_args<stepfuse_swiglu_backward_args>();
  args.dy = dy;
  args.gate_up = gate_up;
  args.dgate_up = gate_up;
  args.y = y;
  executor.run(args);
}

}  // namespace trainer
