#include "model/layers/norm.h"

#include <utility>

namespace trainer {

RmsNorm::RmsNorm(LayerContext& context, const NormSpec& spec)
    : context_(context),
      gain_(context.groups, spec.gain),
      eps_(spec.eps),
      rstd_(context.recompute, Recompute::kNorms, [this] {
        forward();  // which holds rstd, since the backward pass drops nothing
        return rstd_.take();
      }) {}

RmsNorm& RmsNorm::of(Activation& x) {
  x_ = &x;
  return *this;
}

Buffer RmsNorm::forward(const Tensor& amax) {
  const Tensor& x = x_->get();
  Buffer y = context_.arena().allocate_like(x);
  Buffer rstd = context_.arena().allocate(kF32, {x.shape[0]});
  auto args = default_args<stepfuse_rms_norm_forward_args>();
  args.x = x;
  args.weight = gain_.value();
  args.y = y;
  args.rstd = rstd;
  args.amax = amax;
  args.eps = eps_;
  args.rounding = kNormRounding;
  context_.executor.run(args);
  rstd_.hold(std::move(rstd)).set_aside();
  return y;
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
  args.rounding = kNormRounding;
  context_.executor.run(args);
}

}  // namespace trainer
