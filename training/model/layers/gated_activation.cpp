#include "model/layers/gated_activation.h"

namespace trainer {

TRAINER_OPERATOR(geglu_backward);
TRAINER_OPERATOR(geglu_forward);
TRAINER_OPERATOR(swiglu_backward);
TRAINER_OPERATOR(swiglu_forward);

namespace {

// Calls run(args) with the arguments of the kind's operator.
template <class SwiGluArgs, class GeGluArgs, class Run>
void with_gate_args(GateKind kind, const Run& run) {
  if (kind == GateKind::kSwiGlu) return run(default_args<SwiGluArgs>());
  auto args = default_args<GeGluArgs>();
  args.approximate = STEPFUSE_APPROXIMATION_TANH;
  run(args);
}

}  // namespace

Buffer gated_forward(Executor& executor, GateKind kind, const Tensor& gate_up) {
  Buffer y = executor.arena().allocate(gate_up.dtype, {gate_up.shape[0], gate_up.shape[1] / 2});
  with_gate_args<stepfuse_swiglu_forward_args, stepfuse_geglu_forward_args>(kind, [&](auto args) {
    args.gate_up = gate_up;
    args.y = y;
    executor.run(args);
  });
  return y;
}

void gated_backward(Executor& executor, GateKind kind, const Tensor& gate_up, const Tensor& dy,
                    const Tensor& y) {
  with_gate_args<stepfuse_swiglu_backward_args, stepfuse_geglu_backward_args>(kind, [&](auto args) {
    args.dy = dy;
    args.gate_up = gate_up;
    args.dgate_up = gate_up;
    args.y = y;
    executor.run(args);
  });
}

}  // namespace trainer
