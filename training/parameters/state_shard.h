#pragma once

#include <cstddef>
#include <cstdint>

#include "common/tensor.h"

namespace trainer {

// Int8 moments have scales for each block of this many elements, counted from their unit's start.
inline constexpr int64_t kMomentBlock = STEPFUSE_ADAMW_BLOCK_SIZE;

// Of so many elements. The last block may be short.
constexpr int64_t moment_blocks(int64_t elements) {
  return (elements + kMomentBlock - 1) / kMomentBlock;
}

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
  // Only with int8 moments: an element for each block.
  Tensor exp_avg_scale;
  Tensor exp_avg_sq_scale;
};

}  // namespace trainer
