#pragma once

#include <vector>

#include "common/immovable.h"
#include "parameters/layout.h"

namespace trainer {

// Where a gradient is written.
struct Gradient {
  Tensor tensor;            // of the weights' dtype, or F32
  bool accumulate = false;  // add to what it holds; otherwise overwrite all of it
};

// The stretch of a unit that this process holds and updates.
struct OwnedWeights {
  const Unit* unit = nullptr;
  Range range;
  Tensor weights;  // flat; any elements beyond the range's size are padding

  // Of the first element in the whole model.
  [[nodiscard]] int64_t first_index() const { return unit->first_index + range.begin; }
};

// Holds the weights and their gradients, on one device or sharded over ranks.
class ParameterStore : Immovable {
 public:
  virtual ~ParameterStore() = default;

  // For the model. A tensor is flat, holds a whole unit, and is valid on the compute stream from an
  // acquire until its release. Several units may be held at once.
  virtual Tensor acquire_weights(size_t unit) = 0;
  virtual void release_weights(size_t unit) = 0;
  // Once for each trained unit in each micro-batch. The release says that the gradient is complete.
  virtual Gradient acquire_gradients(size_t unit) = 0;
  virtual void release_gradients(size_t unit) = 0;
  // For an operator that finds a gradient's L2 norm as it writes this range. If what it writes is
  // the step's whole gradient, this gives it one F32 for the norm, and the range is not read again.
  virtual Tensor place_for_norm(size_t /*unit*/, const Range& /*range*/) { return {}; }

  // For the step. `micro_batch` counts from 0 in each step.
  virtual void begin_micro_batch(int64_t step, int64_t micro_batch) = 0;
  virtual void end_micro_batch() = 0;
  // In place of those two, for a pass that ends at the head and makes no gradient.
  virtual void begin_forward_only() = 0;
  virtual void end_step() = 0;

  // For the optimizer: one for each unit. The gradients are the step's, and valid until end_step().
  // That of a frozen unit is not given.
  [[nodiscard]] virtual std::vector<OwnedWeights> owned() const = 0;
  [[nodiscard]] virtual std::vector<Tensor> gradients() const = 0;
  // Tensors whose squares add up to those of a unit's gradient.
  [[nodiscard]] virtual std::vector<Tensor> norm_terms(size_t /*unit*/,
                                                       const Tensor& gradient) const {
    return {gradient};
  }
};

}  // namespace trainer
