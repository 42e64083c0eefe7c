#pragma once

#include <utility>

#include "model/context.h"
#include "model/spec.h"

namespace trainer {

// These models round a normalised value before they apply the gain.
constexpr stepfuse_norm_rounding kNormRounding = STEPFUSE_NORM_ROUND_LLAMA;

// y = gain * x / rms(x).
class RmsNorm : Immovable {
 public:
  RmsNorm(LayerContext& context, const NormSpec& spec);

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
    args.eps = eps_;
    args.rounding = kNormRounding;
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
  double eps_;
  Activation* x_ = nullptr;
  Saved<Buffer> rstd_;
};

}  // namespace trainer
