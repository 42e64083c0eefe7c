// Sums for each channel of a group that is on chip. A few neighbouring lanes hold a run of columns,
// and write one part for each channel that the run meets.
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

  // A pass over the row that, for each channel in a slot's run, adds up the run's terms(slot,
  // channel, holds), where holds(lane) says whether that lane of the slot is the channel's.
  template <class Row, class Terms>
  __device__ __forceinline__ void sum(Row& row, const ColumnChannels& channels,
                                      const Terms& terms) const {
    Pair* const row_sums = sums + uint64_t{row.index()} * row_parts_;
    if (!even_) {
      return row.for_each([&](const auto& slot) { sum_uneven(slot, row_sums, channels, terms); });
    }
    row.for_each([&](const auto& slot) {
      const Pair own = terms(slot, channels.within(slot.first), EveryLane{});
      if (sums != nullptr) write_whole(row_sums[slot.first >> run_shift_], own);
    });
  }

 private:
  struct EveryLane {
    __device__ bool operator()(int /*lane*/) const { return true; }
  };

  template <class Slot, class Terms>
  __device__ __forceinline__ void sum_uneven(const Slot& slot, Pair* row_sums,
                                             const ColumnChannels& channels,
                                             const Terms& terms) const {
    const int run = slot.first >> run_shift_;
    const int run_first = run << run_shift_;
    const int run_end = run_first + (1 << run_shift_);
    const int end = min(run_end, slot.width);
    const int present = lanes_before(slot, end - run_first);
#pragma unroll 1
    for (int channel = channels.within(run_first); channel * positions_ < end; ++channel) {
      const int first = channel * positions_;
      const bool whole = first <= run_first && run_end <= first + positions_;
      const Pair own =
          whole ? terms(slot, channel, EveryLane{}) : terms(slot, channel, [&](int lane) {
            return static_cast<unsigned>(slot.column(lane) - first) <
                   static_cast<unsigned>(positions_);
          });
      if (sums == nullptr) continue;
      Pair* const parts = row_sums + channel * count;
      const int part = run - (first >> run_shift_);
      if (present == lanes) {
        write_whole(parts[part], own);
      } else {
        write_cut(parts[part], own, present);
      }
      // A channel that meets one run fewer than others has a part left over.
      if (part == count - 2 && first + positions_ <= end && lane() == 0) parts[count - 1] = {};
    }
  }

  ChannelParts(const GroupNormBackward& op, const GroupNormBackward::OnChipParts& parts, Pair* out)
      : sums(out),
        lanes(parts.lanes),
        count(parts.count),
        run_shift_(parts.run_shift),
        positions_(op.shape.positions),
        row_parts_(op.shape.group_channels * parts.count),
        even_(op.shape.positions % (1 << parts.run_shift) == 0) {}

  __device__ int lane() const { return threadIdx.x & (lanes - 1); }

  // The rest of the warp may be elsewhere, so shuffles name only the run's first few lanes.
  __device__ unsigned first_lanes(int how_many) const {
    return kWholeWarp >> (kWarp - how_many) << (threadIdx.x % kWarp - lane());
  }

  // How many of a run's lanes have a slot, if the row ends after `columns` of its columns.
  template <class Slot>
  __device__ static int lanes_before(const Slot& slot, int columns) {
    const int cut = columns & (slot.gang * slot.kCount - 1);
    return (columns - cut) / slot.kCount + min(cut, slot.gang);
  }

  __device__ __forceinline__ void write_whole(Pair& part, Pair own) const {
    const float sum = lanes == kWarp ? sum_by_parity(own, kWarp, kWholeWarp)
                                     : sum_by_parity(own, lanes, first_lanes(lanes));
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

  __device__ __forceinline__ void write_cut(Pair& part, Pair own, int present) const {
    for (int distance = 1; distance < present; distance *= 2) {
      unrolled<2>([&](int i) {
        const float other = __shfl_down_sync(first_lanes(present), own[i], distance);
        if (lane() + distance < present) own[i] += other;
      });
    }
    if (lane() == 0) part = own;
  }

  int run_shift_;
  int positions_;
  unsigned row_parts_;
  bool even_;  // whether every channel is whole runs
};

}  // namespace stepfuse::cuda
