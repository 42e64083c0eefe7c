#include "model/linear/linear.h"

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

Linear::Linear(const Setup& setup)
    : context_(setup.context),
      weight_(context_.groups, setup.spec.weight),
      bias_(context_.groups, setup.spec.bias),
      y_(context_.recompute, setup.dropped_from,
         [this] { return compute_output(Layouts::kRowwise); }),
      x_columnwise_(context_.recompute, Recompute::kNorms,
                    [this] { return input_operand(Layouts::kColumnwise); }),
      weight_columnwise_(context_.recompute, Recompute::kNorms, [this] {
        return operand(Role::kWeight, borrowed(weight_.value()), Layouts::kColumnwise);
      }) {}

Activation& Linear::forward(const Producer& x, Activation* residual) {
  producer_ = x;
  residual_ = residual;
  return y_.hold(compute_output(layouts_for(weight_columnwise_)));
}

Operand Linear::input_operand(Layouts layouts) {
  if (RmsNorm* const* norm = std::get_if<RmsNorm*>(&producer_))
    return norm_operand(**norm, layouts);
  if (const SwiGlu* swiglu = std::get_if<SwiGlu>(&producer_)) {
    Operand x = swiglu_operand(swiglu->gate_up->get());
    swiglu->gate_up->set_aside();
    return x;
  }
  return operand(Role::kInput, borrowed(std::get<Activation*>(producer_)->get()), layouts);
}

// When the backward pass repeats this, memory is short, so it keeps no transposed weight.
Buffer Linear::compute_output(Layouts weight_layouts) {
  const Tensor weight = weight_.value();
  Operand x = input_operand(layouts_for(x_columnwise_));
  Buffer y = context_.arena().allocate(weight.dtype, {x.rowwise.values.shape[0], weight.shape[0]});
  Operand w = operand(Role::kWeight, borrowed(weight), weight_layouts);
  write_output(x.rowwise, w.rowwise, bias_.exists() ? bias_.value() : Tensor(),
               residual_ != nullptr ? Tensor(residual_->get()) : Tensor(), y);

  if (!std::holds_alternative<SwiGlu>(producer_)) save_columnwise(x_columnwise_, std::move(x));
  save_columnwise(weight_columnwise_, std::move(w));
  if (residual_ != nullptr) residual_->set_aside();
  return y;
}

Buffer Linear::backward(const Tensor& dy) {
  bias_gradient(dy);
  return backward(operand(Role::kGradient, borrowed(dy), Layouts::kBoth));
}

Buffer Linear::backward(const Operand& dy) {
  if (weight_.gradient().tensor.given()) weight_gradient(dy, x_columnwise_.get());
  x_columnwise_.discard();
  return input_gradient(dy);
}

Operand Linear::backward_through_swiglu(const Tensor& dy, const Linear& source) {
  Buffer gate_up = std::get<SwiGlu>(producer_).gate_up->take();
  bias_gradient(dy);
  const Operand dy_operand = operand(Role::kGradient, borrowed(dy), Layouts::kBoth);
  auto [dgate_up, x] = swiglu_gradients(std::move(gate_up), input_gradient(dy_operand), source);
  if (weight_.gradient().tensor.given()) weight_gradient(dy_operand, x);
  return std::move(dgate_up);
}

Buffer Linear::input_gradient(const Operand& dy) {
  const Tensor weight = weight_.value();
  Buffer dx =
      context_.arena().allocate(weight.dtype, {dy.rowwise.values.shape[0], weight.shape[1]});
  multiply(Gemm::kInputGradient, dy.rowwise, weight_columnwise_.take().columnwise, /*addend=*/{},
           dx);
  return dx;
}

void Linear::weight_gradient(const Operand& dy, const Operand& x) {
  const auto [dweight, accumulate] = weight_.gradient();
  multiply(Gemm::kWeightGradient, dy.columnwise, x.columnwise, accumulate ? dweight : Tensor(),
           dweight);
}

void Linear::bias_gradient(const Tensor& dy) {
  const auto [dbias, accumulate] = bias_.gradient();
  if (!dbias.given()) return;
  const Buffer sums = context_.arena().allocate(kF32, dbias.sizes());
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

void Linear::write_output(const OperandLayout& x, const OperandLayout& weight, const Tensor& bias,
                          const Tensor& residual, const Tensor& y) const {
  multiply(Gemm::kForward, x, weight, residual, y);
  if (!bias.given()) return;
  auto args = default_args<stepfuse_modulate_forward_args>();
  args.y = args.x = y;
  args.shift = bias;
  executor().run(args);
}

Operand Linear::norm_operand(RmsNorm& norm, Layouts layouts) const {
  return operand(Role::kInput, norm.forward(), layouts);
}

Operand Linear::swiglu_operand(const Tensor& gate_up) const {
  return operand(Role::kInput, swiglu_forward(executor(), gate_up), Layouts::kRowwise);
}

Linear::SwiGluGradients Linear::swiglu_gradients(Buffer gate_up, Buffer dy,
                                                 const Linear& source) const {
  swiglu_backward(executor(), gate_up, dy);
  return {source.operand(Role::kGradient, std::move(gate_up), Layouts::kBoth),
          operand(Role::kInput, std::move(dy), Layouts::kColumnwise)};
}

}  // namespace trainer
