#pragma once

#include <vector>

#include "optimizer/adamw.h"
#include "parameters/unit_store.h"

namespace trainer {

// A UnitStore as the step and the optimizer see it.
class ParameterStore : public UnitStore {
 public:
  // One for each unit.
  [[nodiscard]] virtual std::vector<OwnedWeights> owned() const = 0;

  // `micro_batch` counts from 0 in each step.
  virtual void begin_micro_batch(int64_t step, int64_t micro_batch) = 0;
  virtual void end_micro_batch() = 0;
  // In place of those two, for a pass that ends at the head and makes no gradient.
  virtual void begin_forward_only() = 0;
  // The step's gradient of each of owned(), valid until end_step().
  [[nodiscard]] virtual std::vector<Tensor> gradients() const = 0;
  virtual void end_step() = 0;
};

}  // namespace trainer
