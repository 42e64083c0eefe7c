#pragma once

#include "device/executor.h"
#include "model/saved.h"
#include "parameters/weights.h"

namespace trainer {

// What all of a model's layers share.
struct LayerContext {
  Executor& executor;
  AcquiredGroups groups;
  DType dtype;  // of activations
  bool keeps_transposed_weights;
  // Of the block that is running. The backward pass runs at kNothing, so that a value which it
  // rebuilds stays until its last use.
  Recompute recompute = Recompute::kNothing;

  [[nodiscard]] Arena& arena() const { return executor.arena(); }
};

}  // namespace trainer
