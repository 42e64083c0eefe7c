#pragma once

#include "device/executor.h"

namespace trainer {

// Sums gradients over a step's micro-batches. A bf16 sum is rounded stochastically, so that small
// terms are not dropped.
class GradientAdder {
 public:
  GradientAdder(Executor& executor, uint64_t seed);

  void begin_micro_batch(int64_t step, int64_t micro_batch);
  // In a step's first micro-batch the sums hold nothing yet.
  [[nodiscard]] bool first() const { return first_; }

  // `first_index` is that of the tensors' first element in the whole model.
  void add(const Tensor& term, const Tensor& sum, int64_t first_index) const;

 private:
  Executor& executor_;
  uint64_t seed_;
  uint64_t rounding_seed_ = 0;
  bool first_ = true;
};

}  // namespace trainer
