#pragma once

#include <optional>
#include <vector>

#include "model/layout.h"
#include "model/unit_store.h"
#include "optimizer/adamw.h"

namespace trainer {

// Holds every unit whole on one device, so nothing is copied.
class LocalStore final : public UnitStore {
 public:
  // With an `accumulator_dtype`, gradients are summed over micro-batches in resident tensors.
  // Without one, each gradient is a buffer that is allocated only when the backward pass reaches
  // its unit, and so can take the place of activations that are done.
  LocalStore(Executor& executor, const ModelLayout& layout, DType dtype,
             std::optional<DType> accumulator_dtype, uint64_t seed);

  Tensor acquire_weights(size_t unit) override { return owned_[unit].weights; }
  void release_weights(size_t /*unit*/) override {}
  GradientPlace acquire_gradients(size_t unit) override;
  void release_gradients(size_t unit) override;

  [[nodiscard]] const std::vector<OwnedWeights>& owned() const { return owned_; }

  // `micro_batch` counts from 0 in each step.
  void begin_micro_batch(int64_t step, int64_t micro_batch);
  // The step's gradients, one for each unit, valid until end_step().
  [[nodiscard]] std::vector<Tensor> gradients() const;
  void end_step();

 private:
  Executor& executor_;
  uint64_t seed_;
  std::vector<OwnedWeights> owned_;
  std::vector<Tensor> accumulators_;  // empty with one micro-batch a step
  std::vector<Buffer> fresh_;         // gradients of the current micro-batch alone
  bool adding_ = false;
  uint64_t rounding_seed_ = 0;
};

}  // namespace trainer
