#pragma once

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
