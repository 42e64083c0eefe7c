#include "model/layers/residual.h"

namespace trainer {

Residual::Residual(LayerContext& context, const NormSpec& post_norm, Recompute dropped_from)
    : context_(context),
      y_(context.recompute, dropped_from, [this] { return normalize_and_add(); }) {
  // No GEMM needs its result again, so its rstd is kept for as long as its input is.
  if (post_norm.exists()) post_norm_.emplace(context, post_norm, Recompute::kAll);
}

Buffer Residual::normalize_and_add() {
  Buffer y = post_norm_.value().of(*branch_).forward();
  branch_->set_aside();
  auto args = default_args<stepfuse_scale_add_args>();
  args.x = x_->get();
  args.out = args.y = y;
  context_.executor.run(args);
  x_->set_aside();
  return y;
}

Buffer Residual::backward(const Tensor& dy) {
  if (!post_norm_) return borrowed(dy);
  Buffer dbranch = context_.arena().allocate_like(dy);
  post_norm_->backward(dy, /*dresidual=*/{}, dbranch);
  return dbranch;
}

}  // namespace trainer
