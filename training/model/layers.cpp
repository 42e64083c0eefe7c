#include "model/layers.h"

namespace trainer {

void add_bias(Executor& executor, const Tensor& y, const Tensor& bias) {
  auto args = default_args<stepfuse_modulate_forward_args>();
  args.y = args.x = y;
  args.shift = bias;
  executor.run(args);
}

void bias_gradient(Executor& executor, const Tensor& dy, const WeightGradient& dbias) {
  const Buffer sums = executor.arena().allocate(kF32, dbias.tensor.sizes());
  auto summing = default_args<stepfuse_modulate_backward_args>();
  summing.dy = dy;
  summing.dshift = sums;
  executor.run(summing);

  auto adding = default_args<stepfuse_scale_add_args>();
  adding.x = sums;
  if (dbias.accumulate) adding.y = dbias.tensor;
  adding.out = dbias.tensor;
  executor.run(adding);
}

RmsNorm::RmsNorm(Executor& executor, const Tensor& x, const Tensor& weight, double eps,
                 const Tensor& amax)
    : executor_(executor),
      x_(x),
      y_(executor.arena().allocate_like(x)),
      rstd_(executor.arena().allocate(kF32, {x.shape[0]})) {
  auto args = default_args<stepfuse_rms_norm_forward_args>();
  args.x = x;
  args.weight = weight;
  args.y = y_;
  args.rstd = rstd_;
  args.amax = amax;
  args.eps = eps;
  args.rounding = kNormRounding;
  executor.run(args);
}

void RmsNorm::backward(const Tensor& weight, const Tensor& dy, const Tensor& dresidual,
                       const Tensor& dx, const WeightGradient& dweight) const {
  auto args = default_args<stepfuse_rms_norm_backward_args>();
  args.dy = dy;
  args.x = x_;
  args.weight = weight;
  args.rstd = rstd_;
  args.dsum = dresidual;
  args.dx = dx;
  args.dweight = dweight.tensor;
  args.rounding = kNormRounding;
  args.accumulate = dweight.accumulate;
  executor_.run(args);
}

Buffer swiglu(Executor& executor, const Tensor& gate_up) {
  Buffer y = executor.arena().allocate(gate_up.dtype, {gate_up.shape[0], gate_up.shape[1] / 2});
  auto args = default_args<stepfuse_swiglu_forward_args>();
  args.gate_up = gate_up;
  args.y = y;
  executor.run(args);
  return y;
}

void swiglu_backward(Executor& executor, const Tensor& gate_up, const Tensor& dy) {
  auto args = default_args<stepfuse_swiglu_backward_args>();
  args.dy = dy;
  args.gate_up = gate_up;
  args.dgate_up = gate_up;
  args.y = dy;
  executor.run(args);
}

}  // namespace trainer
