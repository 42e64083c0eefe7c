#include "model/linear/linear.h"

namespace trainer {

Linear::Linear(const Setup& setup)
    : context_(setup.context),
      y_(context_.recompute, setup.dropped_from, [this] { return compute(/*repeating=*/true); }) {}

Activation& Linear::forward(const Producer& x, Activation* residual) {
  producer_ = x;
  residual_ = residual;
  return y_.hold(compute(/*repeating=*/false));
}

Buffer Linear::compute(bool repeating) {
  if (residual_ == nullptr) return output(/*residual=*/{}, repeating);
  Buffer y = output(residual_->get(), repeating);
  residual_->set_aside();
  return y;
}

Operand Linear::input_operand(Layouts layouts) {
  if (RmsNorm* const* norm = std::get_if<RmsNorm*>(&producer_))
    return norm_operand(**norm, layouts);
  if (reads_gate()) {
    const auto [kind, gate_up] = gated();
    Operand x = kind == GateKind::kSwiGlu ? swiglu_operand(gate_up->get())
                                          : unfused_gated_operand(gate_up->get());
    gate_up->set_aside();
    return x;
  }
  return operand(Role::kInput, borrowed(std::get<Activation*>(producer_)->get()), layouts);
}

Operand Linear::norm_operand(RmsNorm& norm, Layouts layouts) const {
  return operand(Role::kInput, norm.forward(), layouts);
}

Operand Linear::swiglu_operand(const Tensor& gate_up) const {
  return unfused_gated_operand(gate_up);
}

Operand Linear::unfused_gated_operand(const Tensor& gate_up) const {
  return operand(Role::kInput, gated_forward(executor(), gated().kind, gate_up), Layouts::kRowwise);
}

}  // namespace trainer
