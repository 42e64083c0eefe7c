#include "model/factor.h"

#include <utility>

#include "device/basic.h"
#include "model/layers.h"

namespace trainer {

Factor Factor::owning(Buffer matrix) {
  const Tensor view = matrix;
  return {.matrix = view, .by_row = std::move(matrix)};
}

Factor::Operand Factor::rows() const { return {scale.given() ? Tensor(by_row) : matrix, scale}; }

Factor::Operand Factor::columns() const {
  return {scale.given() ? Tensor(by_column) : transposed(matrix), scale};
}

Factor FactorMaker::allocate(const Shape& shape, Copies copies) const {
  Arena& arena = executor_.arena();
  Factor factor{.scale = scale_};
  if (copies != Copies::kByColumn) factor.by_row = arena.allocate(format_, shape);
  if (copies != Copies::kByRow) factor.by_column = arena.allocate(format_, {shape[1], shape[0]});
  return factor;
}

template <class Args>
Factor FactorMaker::quantize(Args args, const Shape& shape, Copies copies) const {
  Factor factor = allocate(shape, copies);
  args.q = factor.by_row;
  args.q_transposed = factor.by_column;
  args.scale = scale_;
  executor_.run(args);
  return factor;
}

Factor FactorMaker::of(const Tensor& matrix, Copies copies, const Tensor& amax) const {
  if (!fp8()) return {.matrix = matrix};
  auto args = default_args<stepfuse_fp8_quantize_args>();
  args.x = matrix;
  args.amax = amax;
  if (!amax.given()) args.guess = scale_;
  return quantize(args, matrix.sizes(), copies);
}

Factor FactorMaker::of_swiglu(const Tensor& gate_up) const {
  if (!fp8()) return Factor::owning(swiglu(executor_, gate_up));
  auto args = default_args<stepfuse_fp8_swiglu_forward_args>();
  args.gate_up = gate_up;
  args.guess = scale_;
  return quantize(args, {gate_up.shape[0], gate_up.shape[1] / 2}, Copies::kByRow);
}

SwiGluGradients FactorMaker::of_swiglu_backward(Buffer gate_up, Buffer dy,
                                                const FactorMaker& y_maker) const {
  if (!fp8()) {
    swiglu_backward(executor_, gate_up, dy);
    return {Factor::owning(std::move(gate_up)), Factor::owning(std::move(dy))};
  }
  Factor y = y_maker.allocate(dy.sizes(), Copies::kByColumn);
  auto args = default_args<stepfuse_fp8_swiglu_backward_args>();
  args.dy = dy;
  args.gate_up = gate_up;
  args.guess = scale_;
  args.y_scale = y.scale;
  args.y_transposed = y.by_column;
  Factor dgate_up = quantize(args, gate_up.sizes(), Copies::kBoth);
  gate_up.release();
  dy.release();
  return {std::move(dgate_up), std::move(y)};
}

}  // namespace trainer
