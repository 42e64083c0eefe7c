#pragma once

#include "core/views.h"

namespace stepfuse {

// Tensors are Rows with one sample a row.
struct GroupShape {
  int64_t batch = 0;
  int64_t channels = 0;
  int64_t positions = 0;
  int64_t groups = 1;
  int64_t group_channels = 0;
  bool channels_last = false;

  constexpr int64_t sample_size() const { return channels * positions; }
  constexpr int64_t group_size() const { return group_channels * positions; }
  constexpr bool empty() const { return batch * sample_size() == 0; }

  // One channel of one sample, at every position.
  STEPFUSE_HOST_DEVICE Values channel(const Rows& tensor, int64_t sample, int64_t index) const {
    return {tensor.from(sample, index * (channels_last ? 1 : positions)).data, tensor.dtype,
            channels_last ? channels : 1};
  }
};

}  // namespace stepfuse
