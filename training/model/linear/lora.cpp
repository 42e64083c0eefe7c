#include "model/linear/lora.h"

#include <utility>

namespace trainer {

LoraLinear::LoraLinear(const Setup& setup, DType projected_dtype)
    : Linear(setup),
      spec_(setup.spec),
      projected_dtype_(projected_dtype),
      bias_(context().groups, spec_.bias),
      a_(context().groups, spec_.adapters.a),
      b_(context().groups, spec_.adapters.b),
      x_(context().recompute, Recompute::kNorms,
         [this] { return input_operand(Layouts::kRowwise); }),
      projected_(context().recompute, setup.dropped_from, nullptr) {}

Buffer LoraLinear::output(const Tensor& residual, bool repeating) {
  Arena& arena = context().arena();
  Operand x = input_operand(Layouts::kRowwise);
  const int64_t tokens = x.rowwise.values.shape[0];
  const int64_t ranks = a_.exists() ? a_.value().shape[0] : 0;
  Buffer y = arena.allocate(context().dtype, {tokens, spec_.outputs()});
  projected_.hold(arena.allocate(projected_dtype_, {tokens, ranks}));
  write_output(x.rowwise, residual, y);
  projected_.set_aside();
  if (a_.exists() && !repeating) x_.hold(std::move(x)).set_aside();
  return y;
}

Buffer LoraLinear::backward(const Tensor& dy) {
  return backward(operand(Role::kGradient, borrowed(dy), Layouts::kRowwise));
}

Buffer LoraLinear::backward(const Operand& dy) {
  const Operand x = a_.exists() ? x_.take() : Operand();
  Buffer dx =
      context().arena().allocate(context().dtype, {dy.rowwise.values.shape[0], spec_.inputs()});
  write_gradients(dy.rowwise, x.rowwise, dx);
  projected_.discard();
  return dx;
}

Operand LoraLinear::backward_through_gate(const Tensor& dy, const Linear& /*source*/) {
  const Buffer dproduct = backward(dy);
  const auto [kind, gate_up] = gated();
  return kind == GateKind::kSwiGlu ? swiglu_gradient(gate_up->take(), dproduct)
                                   : unfused_gated_gradient(gate_up->take(), dproduct);
}

Operand LoraLinear::swiglu_gradient(Buffer gate_up, const Tensor& dy) const {
  return unfused_gated_gradient(std::move(gate_up), dy);
}

Operand LoraLinear::unfused_gated_gradient(Buffer gate_up, const Tensor& dy) const {
  gated_backward(executor(), gated().kind, gate_up, dy, /*y=*/{});
  return operand(Role::kGradient, std::move(gate_up), Layouts::kRowwise);
}

}  // namespace trainer
