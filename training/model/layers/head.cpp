#include "model/layers/head.h"

#include <algorithm>

namespace trainer {

Head::Head(LayerContext& context, const NormSpec& norm, const ParameterStack& projection,
           double workspace_share, bool int8_gradient)
    : context_(context),
      norm_(context, norm),
      projection_(context.groups, projection),
      workspace_share_(workspace_share),
      int8_gradient_(int8_gradient) {}

void Head::forward(Activation& x, const Targets& targets) {
  run_loss(norm_.of(x).forward(), targets, /*dnormalized=*/{});
  x.discard();
}

Buffer Head::forward_backward(Activation& x, const Targets& targets) {
  const Buffer normalized = norm_.of(x).forward();
  Buffer gradient = context_.arena().allocate_like(normalized);
  run_loss(normalized, targets, gradient);
  norm_.backward(gradient, /*dresidual=*/{}, /*dx=*/gradient);
  return gradient;
}

void Head::run_loss(const Tensor& normalized, const Targets& targets,
                    const Tensor& dnormalized) const {
  constexpr int64_t kGemmTile = 128;
  Executor& executor = context_.executor;
  const Gradient dprojection = projection_.gradient();
  auto args = default_args<stepfuse_linear_cross_entropy_forward_args>();
  args.x = normalized;
  args.weight = projection_.value();
  args.target = targets.ids;
  args.denominator.value = static_cast<double>(targets.denominator);
  args.loss = targets.loss;
  args.dx = dnormalized;
  args.dweight = dprojection.tensor;
  args.accumulate = dprojection.accumulate;
  args.int8_dweight = int8_gradient_;
  size_t workspace_bytes = executor.workspace_bytes(args, workspace_share_);
  if (targets.kept) {
    // The memory plan holds one size: enough to gather all but one token, or to take them as they
    // lie.
    args.max_kept_tokens = targets.ids.shape[0] - 1;
    workspace_bytes = std::max(workspace_bytes, executor.workspace_bytes(args, workspace_share_));
    // Whole tiles cost the GEMMs no more, and make few shapes to choose algorithms for.
    args.max_kept_tokens = (*targets.kept + kGemmTile - 1) / kGemmTile * kGemmTile;
  }
  executor.run_within(workspace_bytes, args);
}

}  // namespace trainer
