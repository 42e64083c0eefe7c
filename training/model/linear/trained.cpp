#include "model/linear/trained.h"

#include <utility>

namespace trainer {
namespace {

// A view costs nothing to make again, and that of a weight is not valid until the backward pass.
void save_columnwise(Saved<Operand>& saved, Operand operand) {
  operand.rowwise = {};
  if (operand.columnwise.values.owns_memory()) saved.hold(std::move(operand)).set_aside();
}

Layouts layouts_for(const Saved<Operand>& columnwise) {
  return columnwise.is_kept() ? Layouts::kBoth : Layouts::kRowwise;
}

}  // namespace

TrainedLinear::TrainedLinear(const Setup& setup)
    : Linear(setup),
      weight_(context().groups, setup.spec.weight),
      bias_(context().groups, setup.spec.bias),
      x_columnwise_(context().recompute, Recompute::kNorms,
                    [this] { return input_operand(Layouts::kColumnwise); }),
      weight_columnwise_(context().recompute, Recompute::kNorms, [this] {
        return operand(Role::kWeight, borrowed(weight_.value()), Layouts::kColumnwise);
      }) {}

Buffer TrainedLinear::output(const Tensor& residual, bool repeating) {
  const Tensor weight = weight_.value();
  Operand x = input_operand(layouts_for(x_columnwise_));
  Buffer y = context().arena().allocate(weight.dtype, {x.rowwise.values.shape[0], weight.shape[0]});
  Operand w = operand(Role::kWeight, borrowed(weight),
                      repeating ? Layouts::kRowwise : layouts_for(weight_columnwise_));
  write_output(x.rowwise, w.rowwise, bias_.value(), residual, y);

  if (!reads_gate()) save_columnwise(x_columnwise_, std::move(x));
  save_columnwise(weight_columnwise_, std::move(w));
  return y;
}

Buffer TrainedLinear::backward(const Tensor& dy) {
  bias_gradient(dy);
  return backward(operand(Role::kGradient, borrowed(dy), Layouts::kBoth));
}

Buffer TrainedLinear::backward(const Operand& dy) {
  weight_gradient(dy, x_columnwise_.get());
  x_columnwise_.discard();
  return input_gradient(dy);
}

Operand TrainedLinear::backward_through_gate(const Tensor& dy, const Linear& source) {
  Buffer gate_up = gated().gate_up->take();
  bias_gradient(dy);
  const Operand dy_operand = operand(Role::kGradient, borrowed(dy), Layouts::kBoth);
  const auto gradients = gated().kind == GateKind::kSwiGlu
                             ? &TrainedLinear::swiglu_gradients
                             : &TrainedLinear::unfused_gated_gradients;
  auto [dgate_up, x] = (this->*gradients)(std::move(gate_up), input_gradient(dy_operand), source);
  weight_gradient(dy_operand, x);
  return std::move(dgate_up);
}

Buffer TrainedLinear::input_gradient(const Operand& dy) {
  const Tensor weight = weight_.value();
  Buffer dx =
      context().arena().allocate(weight.dtype, {dy.rowwise.values.shape[0], weight.shape[1]});
  write_input_gradient(dy, dx);
  return dx;
}

void TrainedLinear::write_input_gradient(const Operand& dy, const Tensor& dx) {
  multiply(Gemm::kInputGradient, dy.rowwise, weight_columnwise_.take().columnwise, /*addend=*/{},
           dx);
}

void TrainedLinear::weight_gradient(const Operand& dy, const Operand& x) {
  const auto [dweight, accumulate] = weight_.gradient();
  multiply(Gemm::kWeightGradient, dy.columnwise, x.columnwise, accumulate ? dweight : Tensor(),
           dweight);
}

void TrainedLinear::bias_gradient(const Tensor& dy) {
  const auto [dbias, accumulate] = bias_.gradient();
  if (!dbias.given()) return;
  const Buffer sums = context().arena().allocate(kF32, dbias.sizes());
  auto summing = default_args<stepfuse_modulate_backward_args>();
  summing.dy = dy;
  summing.dshift = sums;
  executor().run(summing);

  auto adding = default_args<stepfuse_scale_add_args>();
  adding.x = sums;
  if (accumulate) adding.y = dbias;
  adding.out = dbias;
  executor().run(adding);
}

void TrainedLinear::write_output(const OperandLayout& x, const OperandLayout& weight,
                                 const Tensor& bias, const Tensor& residual,
                                 const Tensor& y) const {
  multiply(Gemm::kForward, x, weight, residual, y);
  if (!bias.given()) return;
  auto args = default_args<stepfuse_modulate_forward_args>();
  args.y = args.x = y;
  args.shift = bias;
  executor().run(args);
}

TrainedLinear::GatedGradients TrainedLinear::swiglu_gradients(Buffer gate_up, Buffer dy,
                                                              const Linear& source) const {
  return unfused_gated_gradients(std::move(gate_up), std::move(dy), source);
}

TrainedLinear::GatedGradients TrainedLinear::unfused_gated_gradients(Buffer gate_up, Buffer dy,
                                                                     const Linear& source) const {
  gated_backward(executor(), gated().kind, gate_up, dy, /*y=*/dy);
  return {source.operand(Role::kGradient, std::move(gate_up), Layouts::kBoth),
          operand(Role::kInput, std::move(dy), Layouts::kColumnwise)};
}

}  // namespace trainer
