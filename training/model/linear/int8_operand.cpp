#include "model/linear/int8_operand.h"

namespace trainer {

TRAINER_OPERATOR(int8_quantize);
TRAINER_OPERATOR(int8_rms_norm);
TRAINER_OPERATOR(int8_swiglu_backward);
TRAINER_OPERATOR(int8_swiglu_forward);

template <>
WorkDetail detail_of(const stepfuse_int8_quantize_args& args) {
  return {.sizes = {args.x.shape[0], args.x.shape[1]}};
}

namespace {

// Runs any of the library's operators that write INT8.
template <class Args>
void quantize_into(Executor& executor, Args args, const Operand& result) {
  args.q = result.rowwise.values;
  args.scale = result.rowwise.scale;
  args.balance = result.rowwise.balance;
  args.q_transposed = result.columnwise.values;
  args.scale_transposed = result.columnwise.scale;
  executor.run(args);
}

}  // namespace

Operand Int8Quantizer::allocate(const Shape& shape, Layouts layouts) const {
  Arena& arena = executor_.arena();
  const auto quantized = [&](int64_t rows, int64_t width) {
    return OperandLayout{arena.allocate(kI8, {rows, padded_width(width)}),
                         arena.allocate(kF32, {rows})};
  };
  Operand result;
  if (layouts != Layouts::kColumnwise) {
    result.rowwise = quantized(shape[0], shape[1]);
    if (balance_ == Balance::kOn) result.rowwise.balance = arena.allocate(kF32, {shape[1]});
  }
  if (layouts != Layouts::kRowwise) result.columnwise = quantized(shape[1], shape[0]);
  return result;
}

void Int8Quantizer::write(const Tensor& matrix, const Operand& result) const {
  auto args = default_args<stepfuse_int8_quantize_args>();
  args.x = matrix;
  quantize_into(executor_, args, result);
}

Operand Int8Quantizer::of(const Tensor& matrix, Layouts layouts) const {
  Operand result = allocate(matrix.sizes(), layouts);
  write(matrix, result);
  return result;
}

Operand Int8Quantizer::of_norm(RmsNorm& norm, Layouts layouts) const {
  return norm.forward_with<stepfuse_int8_rms_norm_args>([&](const auto& args, const Tensor& x) {
    Operand result = allocate(x.sizes(), layouts);
    quantize_into(executor_, args, result);
    return result;
  });
}

Operand Int8Quantizer::of_swiglu(const Tensor& gate_up) const {
  Operand result = allocate({gate_up.shape[0], gate_up.shape[1] / 2}, Layouts::kRowwise);
  auto args = default_args<stepfuse_int8_swiglu_forward_args>();
  args.gate_up = gate_up;
  quantize_into(executor_, args, result);
  return result;
}

Operand Int8Quantizer::of_swiglu_gradient(const Tensor& gate_up, const Tensor& dy, Layouts layouts,
                                          const Operand& y) const {
  Operand result = allocate(gate_up.sizes(), layouts);
  auto args = default_args<stepfuse_int8_swiglu_backward_args>();
  args.dy = dy;
  args.gate_up = gate_up;
  args.y_transposed = y.columnwise.values;
  args.y_scale = y.columnwise.scale;
  quantize_into(executor_, args, result);
  return result;
}

}  // namespace trainer
