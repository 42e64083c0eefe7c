#pragma once

#include <optional>

#include "model/layers/norm.h"

namespace trainer {

// y = x + branch, or with a post-norm, x + norm(branch).
class Residual : Immovable {
 public:
  // `dropped_from` is the level at which the backward pass computes y again, after a post-norm.
  Residual(LayerContext& context, const NormSpec& post_norm, Recompute dropped_from);

  // branch(addend) runs the branch. Its last GEMM adds the addend, unless that is null.
  template <class Branch>
  Activation& forward(Activation& x, const Branch& branch) {
    if (!post_norm_) return branch(&x);
    x_ = &x;
    branch_ = &branch(nullptr);
    return y_.hold(normalize_and_add());
  }

  // Returns the gradient of the branch. That of x is dy.
  Buffer backward(const Tensor& dy);

 private:
  Buffer normalize_and_add();

  LayerContext& context_;
  std::optional<RmsNorm> post_norm_;
  Activation* x_ = nullptr;
  Activation* branch_ = nullptr;
  Activation y_;
};

}  // namespace trainer
