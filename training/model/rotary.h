#pragma once

#include "attention/attention.h"
#include "model/config.h"
#include "model/layout.h"

namespace trainer {

// Qwen3's RMSNorm of each query and key head, followed by RoPE.
class Rotary {
 public:
  Rotary(Executor& executor, const ModelConfig& config, int64_t seq);

  void build_tables() const;

  // Writes the q and k of `rotated`.
  void forward(const Heads& projected, const BlockTensors& weights, const Heads& rotated) const;
  // In place on the q and k of `gradients`.
  void backward(const Heads& projected, const BlockTensors& weights, const Heads& gradients,
                const BlockTensors& weight_gradients, bool accumulate) const;

 private:
  template <class Args>
  Args shared_args(const Heads& projected, const BlockTensors& weights) const;

  Executor& executor_;
  double theta_;
  double eps_;
  Tensor tables_;  // cos, then sin
};

}  // namespace trainer
