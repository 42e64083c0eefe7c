// Channels first, a group is a row. The row engine takes it if it fits on chip and is whole
// packets, which it does faster than tiles do.
#pragma once

#include <algorithm>

#include "cuda/row_engine.cuh"
#include "ops/norm/group_norm/op.h"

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
  // Beyond this a block has its multiprocessor to itself.
  constexpr int64_t kMostBytes = 1536 << 10;
  const auto inputs = kernel.inputs();
  const int64_t channel_bytes = shape.positions * size_of(inputs.back().dtype);
  if (shape.channels_last || shape.empty() || channel_bytes < sizeof(Packet)) return false;
  if (shape.group_channels * channel_bytes * std::ssize(inputs) > kMostBytes) return false;
  if (!inputs.front() || !inputs.back() || !kernel.out) return false;
  const int64_t rows = shape.batch * shape.groups;
  const auto job = row_job(call, rows, shape.group_size(), kernel);
  const bool fills_gpu = rows * job.plan.row_blocks >= call.device.limits().multiprocessors;
  return (fills_gpu || shape.group_size() <= kSmallGroup) &&
         run_if_ordinary(call, rows, shape.group_size(), kernel);
}

// Finds the channel of a row's column without an integer division.
struct ColumnChannels {
  unsigned groups;
  int group_channels;
  int positions;
  float inverse_positions;

  explicit ColumnChannels(const GroupShape& shape)
      : groups(shape.groups),
        group_channels(shape.group_channels),
        positions(shape.positions),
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
  }

  // The whole block calls this before it uses any of them, unless it has first made a reduction.
  __device__ __forceinline__ void await() const {
    if (on_chip_) __syncthreads();
  }

  // Of a channel of the group: x is the weight and y the bias.
  __device__ __forceinline__ float2 of(int channel) const {
    return on_chip_ ? table()[channel] : load(channel);
  }

  // The row's last pass. Stores value(slot)(state, lane), where the state is prepare(the slot's
  // weight and bias). The usual case has its own loop, which halves the instructions spent on this.
  // With kMaySplit, a slot may hold the end of one channel and the start of the next.
  template <bool kMaySplit, class Prepare, class Value>
  __device__ __forceinline__ void finish(Row& row, const Rows& out, const Prepare& prepare,
                                         const Value& value) const {
    const auto store_one_channel = [&](const auto& slot, float2 own) {
      const auto state = prepare(own);
      const auto of_lane = value(slot);
      slot.store(out, slot.map([&](int i) { return of_lane(state, i); }));
    };
    if (kMaySplit && channels_.positions % kLanes<typename Row::Element> != 0) {
      return row.finish([&](const auto& slot) {
        const int channel = channels_.within(slot.first);
        const int left = (channel + 1) * channels_.positions - slot.first;
        // With short channels, each warp would take both branches.
        if (channels_.positions >= kLongChannel && left >= kLanes<typename Row::Element>)
          return store_one_channel(slot, of(channel));
        const auto own = prepare(of(channel));
        const auto next = prepare(of(min(channel + 1, channels_.group_channels - 1)));
        const auto of_lane = value(slot);
        slot.store(out,
                   slot.map([&](int i) { return i < left ? of_lane(own, i) : of_lane(next, i); }));
      });
    }
    if (on_chip_) {
      return row.finish([&](const auto& slot) {
        store_one_channel(slot, table()[channels_.within(slot.first)]);
      });
    }
    row.finish(
        [&](const auto& slot) { store_one_channel(slot, load(channels_.within(slot.first))); });
  }

 private:
  static constexpr int kCapacity = 128;
  static constexpr int kLongChannel = 1024;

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
