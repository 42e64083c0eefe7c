#include "model/layers/rotary.h"

namespace trainer {

RotaryTables::RotaryTables(Executor& executor, const AttentionShape& shape)
    : executor_(executor), shape_{2, shape.seq, shape.head_dim / 2} {}

Tensor RotaryTables::of(const Rope& rope) {
  Tensor& table = tables_[rope];
  if (!table.given()) table = executor_.arena().resident("tables and scalars", kF32, shape_);
  return table;
}

void RotaryTables::build() const {
  for (const auto& [rope, table] : tables_) {
    const RopeScaling& scaling = rope.scaling;
    auto args = default_args<stepfuse_rope_table_args>();
    args.cos = table.select(0, 0);
    args.sin = table.select(0, 1);
    args.theta = rope.theta;
    args.scaling = scaling.kind;
    args.original_max_position_embeddings = scaling.original_length;
    args.factor = scaling.factor;
    args.low_freq_factor = scaling.low_freq_factor;
    args.high_freq_factor = scaling.high_freq_factor;
    args.beta_fast = scaling.beta_fast;
    args.beta_slow = scaling.beta_slow;
    args.attention_factor = scaling.attention_factor;
    args.mscale = scaling.mscale;
    args.mscale_all_dim = scaling.mscale_all_dim;
    args.truncate = scaling.truncate;
    executor_.run(args);
  }
}

Rotary::Rotary(LayerContext& context, RotaryTables& tables, const AttentionSpec& spec)
    : executor_(context.executor),
      table_(spec.rope ? tables.of(*spec.rope) : Tensor()),
      q_norm_(context.groups, spec.q_norm.gain),
      k_norm_(context.groups, spec.k_norm.gain),
      norm_(spec.q_norm.options) {}

template <class Args>
Args Rotary::with_tables(const Tensor& positions) const {
  auto args = default_args<Args>();
  args.cos = table_.select(0, 0);
  args.sin = table_.select(0, 1);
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
  args.eps = norm_.eps;
  args.weight_offset = norm_.weight_offset;
  args.rounding = norm_.rounding;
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
