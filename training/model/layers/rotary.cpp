#include "model/layers/rotary.h"

#include "model/layers/norm.h"

namespace trainer {

RotaryTables::RotaryTables(Executor& executor, const ModelConfig& config, int64_t seq)
    : executor_(executor),
      theta_(config.rope_theta),
      scaling_(config.rope_scaling),
      tables_(
          executor.arena().resident("tables and scalars", kF32, {2, seq, config.head_dim / 2})) {}

void RotaryTables::build() const {
  auto args = default_args<stepfuse_rope_table_args>();
  args.cos = cos();
  args.sin = sin();
  args.theta = theta_;
  args.scaling = scaling_.kind;
  args.original_max_position_embeddings = scaling_.original_length;
  args.factor = scaling_.factor;
  args.low_freq_factor = scaling_.low_freq_factor;
  args.high_freq_factor = scaling_.high_freq_factor;
  args.beta_fast = scaling_.beta_fast;
  args.beta_slow = scaling_.beta_slow;
  args.attention_factor = scaling_.attention_factor;
  args.mscale = scaling_.mscale;
  args.mscale_all_dim = scaling_.mscale_all_dim;
  args.truncate = scaling_.truncate;
  executor_.run(args);
}

Rotary::Rotary(LayerContext& context, const RotaryTables& tables, const AttentionSpec& spec)
    : executor_(context.executor),
      tables_(tables),
      q_norm_(context.groups, spec.q_norm),
      k_norm_(context.groups, spec.k_norm),
      norm_eps_(spec.qk_norm_eps) {}

template <class Args>
Args Rotary::with_tables(const Tensor& positions) const {
  auto args = default_args<Args>();
  args.cos = tables_.cos();
  args.sin = tables_.sin();
  args.positions = positions;
  return args;
}

template <class Args>
Args Rotary::with_norms(const Heads& projected, const Tensor& positions) const {
  auto args = with_tables<Args>(positions);
  args.q = projected.q;
  args.k = projected.k;
  args.q_weight = q_norm_.value();
  args.k_weight = k_norm_.value();
  args.eps = norm_eps_;
  args.rounding = kNormRounding;
  return args;
}

void Rotary::forward(const Heads& projected, const Tensor& positions, const Heads& rotated) const {
  const auto run = [&](auto args) {
    args.q_out = rotated.q;
    args.k_out = rotated.k;
    executor_.run(args);
  };
  if (q_norm_.exists())
    return run(with_norms<stepfuse_qk_norm_rope_forward_args>(projected, positions));
  auto args = with_tables<stepfuse_rope_forward_args>(positions);
  args.q = projected.q;
  args.k = projected.k;
  run(args);
}

void Rotary::backward(const Heads& projected, const Tensor& positions,
                      const Heads& gradients) const {
  const auto run = [&](auto args) {
    args.dq = args.dq_out = gradients.q;
    args.dk = args.dk_out = gradients.k;
    executor_.run(args);
  };
  if (!q_norm_.exists()) return run(with_tables<stepfuse_rope_backward_args>(positions));
  auto args = with_norms<stepfuse_qk_norm_rope_backward_args>(projected, positions);
  args.dq_weight = q_norm_.gradient().tensor;
  args.dk_weight = k_norm_.gradient().tensor;
  args.accumulate = q_norm_.gradient().accumulate || k_norm_.gradient().accumulate;
  run(args);
}

}  // namespace trainer
