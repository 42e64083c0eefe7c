#include "model/linear.h"

#include <utility>

#include "device/basic.h"

namespace trainer {
namespace {

// Gradients span more orders of magnitude, and need fewer digits.
constexpr DType kValueFormat = kE4M3;
constexpr DType kGradientFormat = kE5M2;

Tensor scale_at(const Tensor& scales, int64_t index) {
  return scales.given() ? scales.select(0, index * Linear::kScaleStride) : scales;
}

}  // namespace

Linear::Linear(Executor& executor, const Tensor& weight, const Tensor& scales)
    : executor_(executor),
      weight_(weight),
      inputs_(executor, kValueFormat, scale_at(scales, 0)),
      weights_(executor, kValueFormat, scale_at(scales, 1)),
      gradients_(executor, kGradientFormat, scale_at(scales, 2)) {}

void Linear::multiply(const Factor::Operand& a, const Factor::Operand& b, const Tensor& out,
                      const Tensor& addend, bool fast_sums) const {
  if (!weights_.fp8()) return matmul(executor_, a.values, transposed(b.values), out, addend);
  auto args = default_args<stepfuse_scaled_matmul_args>();
  args.a = a.values;
  args.b = b.values;
  args.a_scale = a.scale;
  args.b_scale = b.scale;
  args.addend = addend;
  args.out = out;
  args.fast_sums = fast_sums;
  executor_.run(args);
}

Buffer Linear::forward(Factor& x, const Tensor& residual, Factor* kept_weight) const {
  Buffer y =
      executor_.arena().allocate(weight_.dtype, {x.rows().values.shape[0], weight_.shape[0]});
  Factor weight = weights_.of(weight_, kept_weight != nullptr ? Copies::kBoth : Copies::kByRow);
  multiply(x.rows(), weight.rows(), y, residual, /*fast_sums=*/true);
  if (weights_.fp8()) {
    x.by_row.release();
    weight.by_row.release();
    if (kept_weight != nullptr) *kept_weight = std::move(weight);
  }
  return y;
}

Buffer Linear::input_gradient(const Factor& dy, Factor kept_weight) const {
  Buffer dx =
      executor_.arena().allocate(weight_.dtype, {dy.rows().values.shape[0], weight_.shape[1]});
  const Factor weight = kept_weight.by_column.given() ? std::move(kept_weight)
                                                      : weights_.of(weight_, Copies::kByColumn);
  multiply(dy.rows(), weight.columns(), dx, /*addend=*/{}, /*fast_sums=*/true);
  return dx;
}

void Linear::weight_gradient(const Factor& dy, const Factor& x,
                             const WeightGradient& dweight) const {
  // These sums run over the tokens, which may be any number.
  multiply(dy.columns(), x.columns(), dweight.tensor,
           dweight.accumulate ? dweight.tensor : Tensor(), /*fast_sums=*/false);
}

}  // namespace trainer
