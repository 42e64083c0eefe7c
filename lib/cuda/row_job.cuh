// What a row kernel is launched with, and where that puts each thread.
#pragma once

#include <array>

#include "cuda/launch.cuh"
#include "cuda/row_plan.h"
#include "cuda/row_slot.cuh"

namespace stepfuse::cuda {

// Everything that the host can work out is worked out there: a thread may see only one packet.
struct RowGrid {
  unsigned rows;
  int width;
  bool aligned;  // or peeled
  bool peeled;

  RowPlan plan;
  int team_reciprocal;  // ceil(2^20 / team_threads), which divides any thread's number exactly
  int slot_columns;     // between a thread's slots
  int segment_columns;  // of a row, for each block
  int column_sums;
  // Columns are summed over each sample, a run of rows that has its own groups of blocks.
  unsigned samples;
  unsigned sample_rows;
  unsigned sample_groups;
  unsigned row_step;  // rows that a sample's groups cover at once
  float* partials;    // [sample_groups, column_sums, samples, width], or null if none is wanted
};

template <size_t kInputs>
struct RowJob : RowGrid {
  std::array<Rows, kInputs> inputs;
};

template <class T, Gang kGang>
struct RowThread {
  const RowGrid& grid;
  unsigned group = blockIdx.x;  // counts the sets of blocks that share rows
  int rank = 0;                 // in its set
  int team = threadIdx.x * grid.team_reciprocal >> 20;
  int member = threadIdx.x - team * grid.plan.team_threads;
  int first_column;
  int end_column;
  unsigned sample = 0;

  __device__ __forceinline__ explicit RowThread(const RowGrid& of) : grid(of) {
    if (const unsigned blocks = grid.plan.row_blocks; blocks > 1) {
      // A division takes twenty instructions, and a cluster's size never needs one.
      group = (blocks & (blocks - 1)) == 0 ? group >> (31 - __clz(blocks)) : group / blocks;
      rank = blockIdx.x - group * grid.plan.row_blocks;
    }
    first_column = rank * grid.segment_columns + (member - gang_lane()) * kLanes<T> + gang_lane();
    end_column = min((rank + 1) * grid.segment_columns, grid.width);
  }

  // For kernels with column sums. `group` then counts within the sample.
  __device__ __forceinline__ void find_sample() {
    sample = group / grid.sample_groups;
    group -= sample * grid.sample_groups;
  }

  __device__ int gang() const {
    if constexpr (kGang == Gang::kTeam) return grid.plan.gang_threads;
    return kGang == Gang::kWholeWarp ? kWarp : 1;
  }
  __device__ int gang_lane() const { return threadIdx.x & (gang() - 1); }
  __device__ SlotColumns<T, kGang> columns(int first) const { return {first, gang(), grid.width}; }

  // Slots follow each other in shared memory. Each has a cell a thread for every input of every
  // stage, so that a warp's accesses meet no bank conflict.
  __device__ static Packet* cells() {
    // Copies into cells that straddle 128-byte lines cost about 4% of the speed.
    extern __shared__ __align__(128) Packet staged_cells[];
    return staged_cells;
  }

  __device__ float* partials(int sum) const {
    return grid.partials +
           ((int64_t{group} * grid.column_sums + sum) * grid.samples + sample) * grid.width;
  }
};

}  // namespace stepfuse::cuda
