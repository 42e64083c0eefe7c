#pragma once

#include <utility>

#include "model/context.h"
#include "model/spec.h"

namespace trainer {

// y = (weight_offset + gain) * x / rms(x).
class RmsNorm : Immovable {
 public:
  // `dropped_from` is the level at which the backward pass computes rstd again.
  RmsNorm(LayerContext& context, const NormSpec& spec, Recompute dropped_from = Recompute::kNorms);

  // Names the input. The layer that reads the result runs the norm, and may fuse it.
  RmsNorm& of(Activation& x);

  // `amax`, if given, gets the largest magnitude in y.
  Buffer forward(const Tensor& amax = {});
  // The same through any operator that normalises. run(args, x) sets its outputs and runs it.
  template <class Args, class Run>
  auto forward_with(const Run& run) {
    const Tensor& x = x_->get();
    Buffer rstd = context_.arena().allocate(kF32, {x.shape[0]});
    auto args = default_args<Args>();
    args.x = x;
    args.weight = gain_.value();
    args.rstd = rstd;
    args.eps = options_.eps;
    args.weight_offset = options_.weight_offset;
    args.rounding = options_.rounding;
    auto result = run(args, x);
    rstd_.hold(std::move(rstd)).set_aside();
    return result;
  }

  // dx = the gradient through the norm + dresidual. dx may be dy, or dresidual, which is optional.
  // This is the last use of x.
  void backward(const Tensor& dy, const Tensor& dresidual, const Tensor& dx);

 private:
  LayerContext& context_;
  Weight gain_;
  NormOptions options_;
  Activation* x_ = nullptr;
  Saved<Buffer> rstd_;
};

}  // namespace trainer
