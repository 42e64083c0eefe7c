#pragma once

#include <map>

#include "model/attention.h"
#include "model/context.h"
#include "model/spec.h"

namespace trainer {

// The cosine and sine of each position's angles. Layers with the same RoPE share a table.
class RotaryTables {
 public:
  RotaryTables(Executor& executor, const AttentionShape& shape);

  // [2, seq, head_dim / 2]: the cosines and then the sines, once build() has run.
  Tensor of(const Rope& rope);
  void build() const;

 private:
  Executor& executor_;
  Shape shape_;
  std::map<Rope, Tensor> tables_;
};

// RoPE on q and k, after an RMSNorm of each head where the model has one. `positions` is given if
// documents are packed.
class Rotary {
 public:
  Rotary(LayerContext& context, RotaryTables& tables, const AttentionSpec& spec);

  // Whether the layer has RoPE. If not, call neither pass.
  [[nodiscard]] bool exists() const { return table_.given(); }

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
  Tensor table_;
  Weight q_norm_;
  Weight k_norm_;
  NormOptions norm_;
};

}  // namespace trainer
