// Sums for each channel of a group that is on chip. A few neighbouring lanes hold a run of columns,
// all of one channel, and write its sums as one part.
#pragma once

#include <array>

#include "ops/norm/group_norm/on_chip.cuh"

namespace stepfuse::cuda {

class ChannelParts {
 public:
  using Pair = std::array<float, 2>;

  Pair* sums;  // optional: [batch, channels, count]
  int lanes;
  int count;

  ChannelParts(const GroupNormBackward& op, Pair* out)
      : ChannelParts(op, op.on_chip_parts(), out) {}

  // A pass over the row that adds up each run's terms(slot, channel).
  template <class Row, class Terms>
  __device__ __forceinline__ void sum(Row& row, const ColumnChannels& channels,
                                      const Terms& terms) const {
    Pair* const row_sums = sums + uint64_t{row.index()} * row_parts_;
    row.for_each([&](const auto& slot) {
      const Pair own = terms(slot, channels.within(slot.first));
      if (sums != nullptr) write(row_sums[slot.first >> run_shift_], own);
    });
  }

 private:
  ChannelParts(const GroupNormBackward& op, const GroupNormBackward::OnChipParts& parts, Pair* out)
      : sums(out),
        lanes(parts.lanes),
        count(parts.count),
        run_shift_(parts.run_shift),
        row_parts_(op.shape.group_channels * parts.count) {}

  __device__ int lane() const { return threadIdx.x & (lanes - 1); }

  // The rest of the warp may be elsewhere, so shuffles name only the run's lanes.
  __device__ unsigned run_lanes() const {
    return kWholeWarp >> (kWarp - lanes) << (threadIdx.x % kWarp - lane());
  }

  __device__ __forceinline__ void write(Pair& part, Pair own) const {
    const float sum = lanes == kWarp ? sum_by_parity(own, kWarp, kWholeWarp)
                                     : sum_by_parity(own, lanes, run_lanes());
    if (lane() < 2) part[lane()] = sum;
  }

  // Even lanes get the total of the pairs' first halves and odd lanes of the second, which takes
  // half the shuffles of giving both to all.
  __device__ __forceinline__ static float sum_by_parity(Pair own, int lanes, unsigned callers) {
    const bool odd = threadIdx.x % 2 == 1;
    float sum = (odd ? own[1] : own[0]) + __shfl_xor_sync(callers, odd ? own[0] : own[1], 1);
    for (int distance = 2; distance < lanes; distance *= 2)
      sum += __shfl_xor_sync(callers, sum, distance);
    return sum;
  }

  int run_shift_;
  unsigned row_parts_;
};

}  // namespace stepfuse::cuda
