#pragma once

#include <optional>
#include <vector>

#include "parameters/gradient_adder.h"
#include "parameters/layout.h"
#include "parameters/parameter_store.h"

namespace trainer {

// Holds every unit whole on one device, so nothing is copied.
class LocalStore final : public ParameterStore {
 public:
  // With an `accumulator_dtype`, gradients are summed over micro-batches in resident tensors.
  // Without one, each gradient is a buffer that is allocated only when the backward pass reaches
  // its unit, and so can take the place of activations that are done.
  LocalStore(Executor& executor, const ModelLayout& layout, DType dtype,
             std::optional<DType> accumulator_dtype, uint64_t seed);

  Tensor acquire_weights(size_t unit) override { return owned_[unit].weights; }
  void release_weights(size_t /*unit*/) override {}
  Gradient acquire_gradients(size_t unit) override;
  void release_gradients(size_t unit) override;
  Tensor place_for_norm(size_t unit, const Range& range) override;

  [[nodiscard]] std::vector<OwnedWeights> owned() const override { return owned_; }
  void begin_micro_batch(int64_t step, int64_t micro_batch) override {
    adder_.begin_micro_batch(step, micro_batch);
  }
  void end_micro_batch() override {}
  void begin_forward_only() override {}
  [[nodiscard]] std::vector<Tensor> gradients() const override;
  [[nodiscard]] std::vector<Tensor> norm_terms(size_t unit, const Tensor& gradient) const override;
  void end_step() override;

 private:
  // The norms of those parts of a unit's gradient whose operators have found them.
  struct KnownNorms {
    Buffer values;
    std::vector<Range> ranges;
  };

  Executor& executor_;
  GradientAdder adder_;
  std::vector<OwnedWeights> owned_;
  std::vector<Tensor> accumulators_;  // empty with one micro-batch a step
  std::vector<Buffer> fresh_;         // gradients of the current micro-batch alone
  std::vector<KnownNorms> norms_;
};

}  // namespace trainer
