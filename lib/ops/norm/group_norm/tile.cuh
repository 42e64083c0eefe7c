// What the tiles of both layouts share. A tile loads itself, sums its segments and maps itself.
#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/reduce.cuh"
#include "ops/norm/group_norm/tiling.h"

namespace stepfuse::cuda {

struct TileGrid : GroupTiling {
  int batch;
  int positions;
  Divisor channels;
  Divisor sample_groups;
  Divisor group_channels;
  bool channels_last;
  bool moves_packets;  // or else elements, where the tensors' alignments do not allow it
};

// What one thread looks after.
struct Segment {
  int count = 0;    // 0 for a thread that has none
  int channel = 0;  // in the batch
  int part = 0;
  int entry = -1;  // where its channel's coefficients go, or -1 if another segment puts them there
  int first = 0;   // channels first: in shared memory
};

struct SegmentSums {
  float origin;
  Floats<2> sums;
};

// A tile has one for each segment. It holds the segment's task, its sums, its share of its
// group's totals, and at last a channel's coefficients.
union TileEntry {
  struct Task {
    float origin;
    int first;
    int end;
  } task;
  SegmentSums found;
  GroupTotals share;
  float4 coefficients;
};

// An element of an optional parameter. It is converted only when used, so that a thread does not
// wait for one load before it starts the next.
class LateFloat {
 public:
  LateFloat() = default;
  __device__ __forceinline__ LateFloat(const Values& from, int index) {
    if (from.dtype == DType::kF32) {
      bits_ = from.at<uint32_t>(index);
    } else if (from) {
      bits_ = from.at<uint16_t>(index);
    }
  }
  __device__ __forceinline__ float get_or(const Values& from, float absent) const {
    return from ? AnyPacket<1>::to_floats(from.dtype, {bits_})[0] : absent;
  }

 private:
  uint32_t bits_ = 0;
};

// Neighbouring lanes, a power of two of them.
struct Team {
  int lanes;
  int number;
  int lane;

  __device__ explicit Team(int size) : lanes(size), lane(threadIdx.x & (size - 1)) {
    number = threadIdx.x >> (__ffs(size) - 1);
  }
  // Whether any team of this warp is among the first so many. Shuffles need the whole warp.
  __device__ bool warp_is_within(int teams) const {
    return threadIdx.x / kWarp * kWarp < teams * lanes;
  }
};

// x is the last of a pass's inputs.
template <class T, class Pass>
class TileBase {
 public:
  // Counted over the batch.
  int first_group;
  int groups;

  // For each group. They end the block's shared memory.
  __device__ GroupTotals* totals() const {
    Packet* const first = packets(0) + grid_.shared_packets - grid_.tile_groups;
    return static_cast<GroupTotals*>(__builtin_assume_aligned(first, sizeof(Packet)));
  }

 protected:
  static constexpr int kCount = kLanes<T>;
  static constexpr int kInputs = Pass::kInputs;

  __device__ __forceinline__ TileBase(const TileGrid& grid, const Pass& pass, int unit)
      : grid_(grid), pass_(pass) {
    const auto [run, run_unit] = grid.run_units.divide(unit);
    run_ = run;
    run_group_ = run_unit * grid.tile_groups;
    first_group = run * grid.run_groups + run_group_;
    groups = min(grid.tile_groups, grid.run_groups - run_group_);
  }

  __device__ Packet* packets(int input) const {
    extern __shared__ __align__(128) Packet tile_packets[];
    return tile_packets + input * grid_.input_packets;
  }
  __device__ T* elements(int input) const { return reinterpret_cast<T*>(packets(input)); }

  // Returns a function from a lane to its element of each input.
  __device__ __forceinline__ auto read_packet(int packet) const {
    std::array<Floats<kCount>, kInputs> values;
    unrolled<kInputs>([&](int input) { values[input] = unpack<T>(packets(input)[packet]); });
    return [values](int i) { return generate<kInputs>([&](int j) { return values[j][i]; }); };
  }
  __device__ __forceinline__ Floats<kInputs> read_element(int at) const {
    return generate<kInputs>([&](int input) { return widen(elements(input)[at]); });
  }

  const TileGrid& grid_;
  const Pass& pass_;
  int run_;
  int run_group_;
};

}  // namespace stepfuse::cuda
