#include "model/layers/norm.h"

namespace trainer {

RmsNorm::RmsNorm(LayerContext& context, const NormSpec& spec, Recompute dropped_from)
    : context_(context),
      gain_(context.groups, spec.gain),
      options_(spec.options),
      rstd_(context.recompute, dropped_from, [this] {
        forward();  // which holds rstd, since the backward pass drops nothing
        return rstd_.take();
      }) {}

RmsNorm& RmsNorm::of(Activation& x) {
  x_ = &x;
  return *this;
}

Buffer RmsNorm::forward(const Tensor& amax) {
  return forward_with<stepfuse_rms_norm_forward_args>([&](auto args, const Tensor& x) {
    Buffer y = context_.arena().allocate_like(x);
    args.y = y;
    args.amax = amax;
    context_.executor.run(args);
    return y;
  });
}

void RmsNorm::backward(const Tensor& dy, const Tensor& dresidual, const Tensor& dx) {
  const Buffer rstd = rstd_.take();
  const Buffer x = x_->take();
  const Gradient dgain = gain_.gradient();
  auto args = default_args<stepfuse_rms_norm_backward_args>();
  args.dy = dy;
  args.x = x;
  args.weight = gain_.value();
  args.rstd = rstd;
  args.dsum = dresidual;
  args.dx = dx;
  args.dweight = dgain.tensor;
  args.accumulate = dgain.accumulate;
  args.weight_offset = options_.weight_offset;
  args.rounding = options_.rounding;
  context_.executor.run(args);
}

}  // namespace trainer
