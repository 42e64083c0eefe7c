#pragma once

#include "model/attention/attention.h"
#include "model/context.h"
#include "model/spec.h"

namespace trainer {

// The cosine and sine of each position's angles. All layers share them.
class RotaryTables {
 public:
  RotaryTables(Executor& executor, const ModelConfig& config, int64_t seq);

  void build() const;
  [[nodiscard]] Tensor cos() const { return tables_.select(0, 0); }
  [[nodiscard]] Tensor sin() const { return tables_.select(0, 1); }

 private:
  Executor& executor_;
  double theta_;
  RopeScaling scaling_;
  Tensor tables_;
};

// RoPE on q and k, after an RMSNorm of each head where the model has one. `positions` is
// [batch, seq], and is given if documents are packed.
class Rotary {
 public:
  Rotary(LayerContext& context, const RotaryTables& tables, const AttentionSpec& spec);

  // Writes the q and k of `rotated`.
  void forward(const Heads& projected, const Tensor& positions, const Heads& rotated) const;
  // In place on the q and k of `gradients`.
  void backward(const Heads& projected, const Tensor& positions, const Heads& gradients) const;

 private:
  template <class Args>
  [[nodiscard]] Args with_tables(const Tensor& positions) const;
  template <class Args>
  [[nodiscard]] Args with_norms(const Heads& projected, const Tensor& positions) const;

  Executor& executor_;
  const RotaryTables& tables_;
  Weight q_norm_;
  Weight k_norm_;
  double norm_eps_;
};

}  // namespace trainer
