#pragma once

#include "model/attention/attention.h"
#include "model/config.h"
#include "model/layout.h"

namespace trainer {

// RoPE, which in Qwen3 follows an RMSNorm of each query and key head. `positions` is [batch, seq],
// and is given if documents are packed.
class Rotary {
 public:
  Rotary(Executor& executor, const ModelConfig& config, int64_t seq);

  void build_tables() const;

  // Writes the q and k of `rotated`.
  void forward(const Heads& projected, const Tensor& positions, const BlockTensors& weights,
               const Heads& rotated) const;
  // In place on the q and k of `gradients`.
  void backward(const Heads& projected, const Tensor& positions, const BlockTensors& weights,
                const Heads& gradients, const BlockTensors& weight_gradients,
                bool accumulate) const;

 private:
  template <class Args>
  [[nodiscard]] Args with_tables(const Tensor& positions) const;
  template <class Args>
  [[nodiscard]] Args with_norms(const Heads& projected, const Tensor& positions,
                                const BlockTensors& weights) const;

  Executor& executor_;
  ModelConfig config_;
  Tensor tables_;  // cos, then sin
};

}  // namespace trainer
