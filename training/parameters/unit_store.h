#pragma once

#include <cstddef>

#include "common/immovable.h"
#include "common/tensor.h"

namespace trainer {

struct GradientPlace {
  Tensor flat;              // of the weights' dtype, or F32
  bool accumulate = false;  // add to what it holds; otherwise overwrite all of it
};

// All that the model knows of where parameters live. Tensors are flat, hold a whole unit, and are
// valid on the compute stream from an acquire until its release. Several units may be held at once.
class UnitStore : Immovable {
 public:
  virtual ~UnitStore() = default;

  virtual Tensor acquire_weights(size_t unit) = 0;
  virtual void release_weights(size_t unit) = 0;

  // Once for each unit in each micro-batch. The release says that the gradient is complete.
  virtual GradientPlace acquire_gradients(size_t unit) = 0;
  virtual void release_gradients(size_t unit) = 0;
};

}  // namespace trainer
