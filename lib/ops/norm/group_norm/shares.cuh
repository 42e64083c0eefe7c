// How the blocks of a unit add up their shares of each group's totals, always in the same order.
// Clusters were slower at this than the workspace is.
#pragma once

#include "ops/norm/group_norm/tile.cuh"

namespace stepfuse::cuda {

// The shares of one group's tiles, in the workspace.
class Shares {
 public:
  // A NaN that no arithmetic gives.
  static constexpr unsigned long long kAbsent = ~0ULL;

  // Tries, of a microsecond or more each.
  static constexpr int kPatience = 4096;

  __device__ Shares(GroupTotals* all, int tiles, int group)
      : tiles_(tiles),
        words_(reinterpret_cast<unsigned long long*>(all + int64_t{group} * tiles)) {}

  // The first one given stays: a later one may come from a tile that has been mapped in place.
  __device__ void give(int tile, const GroupTotals& share) const {
    unrolled<2>([&](int i) {
      atomicCAS(words_ + 2 * tile + i, kAbsent, bit_cast<unsigned long long>(share[i]));
    });
  }

  // The whole block calls, a team for each of `groups`. Returns whether every share came within so
  // many tries, and if so gives each team its group's totals.
  __device__ __forceinline__ bool await(const Team& team, int groups, int tries,
                                        GroupTotals& totals) const {
    for (; tries > 0; --tries) {
      GroupTotals sums{};
      if (!__syncthreads_or(team.number < groups && collect(team, sums))) {
        if (team.warp_is_within(groups)) totals = reduce_lanes(sums, team.lanes, Add{});
        return true;
      }
      __nanosleep(200);
    }
    return false;
  }

 private:
  // Adds up this lane's part of them, and returns whether any was absent.
  __device__ bool collect(const Team& team, GroupTotals& sums) const {
    bool lacks_one = false;
#pragma unroll 4
    for (int tile = team.lane; tile < tiles_; tile += team.lanes) {
      unsigned long long first, second;
      asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                   : "=l"(first), "=l"(second)
                   : "l"(words_ + 2 * tile));
      lacks_one |= first == kAbsent || second == kAbsent;
      sums = Add{}(sums, GroupTotals{bit_cast<double>(first), bit_cast<double>(second)});
    }
    return lacks_one;
  }

  int tiles_;
  unsigned long long* words_;
};

}  // namespace stepfuse::cuda
