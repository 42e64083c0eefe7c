// Channels first, a group is a row, and if it fits on chip the row engine reads it only once.
#pragma once

#include <algorithm>

#include "cuda/row_engine.cuh"
#include "ops/group_norm/op.h"

namespace stepfuse::cuda {

// A tensor with one group a row. Not given, if its samples have gaps between them.
inline Rows group_rows(const GroupShape& shape, const Rows& samples) {
  if (samples.stride != shape.channels * shape.positions) return {};
  return {samples.data, samples.dtype, shape.group_size()};
}

// Runs the kernel over the groups, unless they do not fit or would leave the GPU mostly idle.
template <class Kernel>
bool run_on_chip(const CudaCall& call, const GroupShape& shape, const Kernel& kernel) {
  // Below this size a group takes less time than further launches would.
  constexpr int64_t kSmallGroup = 65536;
  const auto inputs = kernel.inputs();
  if (shape.channels_last || shape.empty() || shape.group_size() > Tensor::kMaxWidth) return false;
  if (!inputs.front() || !inputs.back() || !kernel.out) return false;
  const int64_t rows = shape.batch * shape.groups;
  const auto job = row_job(call, rows, shape.group_size(), kernel);
  const bool fills_gpu = rows * job.plan.row_blocks >= call.device.limits().multiprocessors;
  if (!job.plan.staged() || (!fills_gpu && shape.group_size() > kSmallGroup)) return false;
  if (Kernel::kAlignedOnly && !job.aligned) return false;
  dispatch_float(inputs[0].dtype, [&]<class T>(T) {
    if (job.aligned) return launch_rows<T, true, true>(call, kernel, job);
    launch_rows<T, Kernel::kAlignedOnly, true>(call, kernel, job);
  });
  return true;
}

// Finds the channel of a row's column without an integer division.
struct ColumnChannels {
  unsigned groups;
  int group_channels;
  float inverse_positions;

  explicit ColumnChannels(const GroupShape& shape)
      : groups(shape.groups),
        group_channels(shape.group_channels),
        inverse_positions(1 / static_cast<float>(shape.positions)) {}

  __device__ int first_of(unsigned row) const { return row % groups * group_channels; }
  // Exact below 2^22 columns, which is more than a cluster holds.
  __device__ int within(int column) const {
    return static_cast<int>((static_cast<float>(column) + 0.5F) * inverse_positions);
  }
};

// The weight and bias of a row's channels. Each new cluster empties the L1 cache, so loading them
// slot by slot would wait on the L2 every time: a block that has one row copies them on chip first.
template <class Row>
class RowAffine {
 public:
  __device__ __forceinline__ RowAffine(Row& row, const ColumnChannels& channels,
                                       const Values& weight, const Values& bias)
      : channels_(channels),
        weight_(weight),
        bias_(bias),
        first_channel_(channels.first_of(row.index())),
        on_chip_(row.has_block() && channels.group_channels <= kCapacity) {
    if (!on_chip_) return;
    row.prefetch();
    for (int i = threadIdx.x; i < channels.group_channels; i += blockDim.x) table()[i] = load(i);
    __syncthreads();
  }

  // x is the weight and y the bias.
  __device__ __forceinline__ float2 at(int column) const {
    const int channel = channels_.within(column);
    return on_chip_ ? table()[channel] : load(channel);
  }

 private:
  static constexpr int kCapacity = 128;

  __device__ static float2* table() {
    __shared__ float2 entries[kCapacity];
    return entries;
  }

  __device__ __forceinline__ float2 load(int channel) const {
    return {Row::Slot::parameter_at(weight_, first_channel_ + channel, 1),
            Row::Slot::parameter_at(bias_, first_channel_ + channel, 0)};
  }

  const ColumnChannels& channels_;
  Values weight_;
  Values bias_;
  int first_channel_;
  bool on_chip_;
};

}  // namespace stepfuse::cuda
