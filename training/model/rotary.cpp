#include "model/rotary.h"

#include "model/layers.h"

namespace trainer {

Rotary::Rotary(Executor& executor, const ModelConfig& config, int64_t seq)
    : executor_(executor),
      theta_(config.rope_theta),
      eps_(config.norm_eps),
      tables_(
          executor.arena().resident("tables and scalars", kF32, {2, seq, config.head_dim / 2})) {}

void Rotary::build_tables() const {
  auto args = default_args<stepfuse_rope_table_args>();
  args.cos = tables_.select(0, 0);
  args.sin = tables_.select(0, 1);
  args.theta = theta_;
  executor_.run(args);
}

template <class Args>
Args Rotary::shared_args(const Heads& projected, const BlockTensors& weights) const {
  auto args = default_args<Args>();
  args.q = projected.q;
  args.k = projected.k;
  args.q_weight = weights.q_norm;
  args.k_weight = weights.k_norm;
  args.cos = tables_.select(0, 0);
  args.sin = tables_.select(0, 1);
  args.eps = eps_;
  args.rounding = kNormRounding;
  return args;
}

void Rotary::forward(const Heads& projected, const BlockTensors& weights,
                     const Heads& rotated) const {
  auto args = shared_args<stepfuse_qk_norm_rope_forward_args>(projected, weights);
  args.q_out = rotated.q;
  args.k_out = rotated.k;
  executor_.run(args);
}

void Rotary::backward(const Heads& projected, const BlockTensors& weights, const Heads& gradients,
                      const BlockTensors& weight_gradients, bool accumulate) const {
  auto args = shared_args<stepfuse_qk_norm_rope_backward_args>(projected, weights);
  args.dq = args.dq_out = gradients.q;
  args.dk = args.dk_out = gradients.k;
  args.dq_weight = weight_gradients.q_norm;
  args.dk_weight = weight_gradients.k_norm;
  args.accumulate = accumulate;
  executor_.run(args);
}

}  // namespace trainer
