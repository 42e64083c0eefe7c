#pragma once

#include <cstddef>
#include <cstdint>

#include "common/tensor.h"

namespace trainer {

// This rank's part of what a step leaves for the next, for one unit. The tensors are flat and hold
// the unit's elements from `first` on, without padding, so they may be empty.
struct StateShard {
  size_t unit = 0;
  int64_t first = 0;
  Tensor weights;
  // The rest are not given for a frozen unit.
  Tensor master;  // only beside 16-bit weights with fp32 state
  Tensor exp_avg;
  Tensor exp_avg_sq;
};

}  // namespace trainer
