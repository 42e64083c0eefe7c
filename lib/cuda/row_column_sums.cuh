// The start and end of a block's column sums. Staged, they live in shared memory and are written
// out once; otherwise slots add straight into the block's row of partial sums.
#pragma once

#include "cuda/row_job.cuh"

namespace stepfuse::cuda {

// Calls body(column, sum, part, cell) for each of the thread's cells of sums.
template <class T, bool kAligned, class Body>
__device__ __forceinline__ void for_each_sum_cell(const RowThread<T, kAligned>& thread,
                                                  const Body& body) {
  const RowGrid& grid = thread.grid;
  auto* cells = reinterpret_cast<float4*>(thread.cells()) + grid.plan.sums_offset + threadIdx.x;
#pragma unroll 1
  for (int column = thread.first_column; column < thread.end_column; column += grid.slot_columns) {
#pragma unroll 1
    for (int sum = 0; sum < grid.column_sums; ++sum) {
      unrolled<kLanes<T> / 4>([&](int part) {
        body(column, sum, part, cells + (sum * kLanes<T> / 4 + part) * blockDim.x);
      });
    }
    cells += grid.plan.slot_cells;
  }
}

template <class T, bool kAligned>
__device__ __forceinline__ void write_partial_sums(const RowThread<T, kAligned>& thread, int column,
                                                   int sum, int part, float4 values) {
  float* first = thread.partials() + int64_t{sum} * thread.grid.width + column;
  if constexpr (kAligned) {
    reinterpret_cast<float4*>(first)[part] = values;
  } else {
    const auto columns = thread.columns(column);
    const auto lanes = bit_cast<Floats<4>>(values);
    unrolled<4>([&](int i) {
      if (columns.has(4 * part + i)) first[columns.offset(4 * part + i)] = lanes[i];
    });
  }
}

template <bool kStaged, class T, bool kAligned>
__device__ __forceinline__ void clear_column_sums(const RowThread<T, kAligned>& thread) {
  for_each_sum_cell(thread, [&](int column, int sum, int part, float4* cell) {
    if constexpr (kStaged) {
      *cell = {};
    } else {
      write_partial_sums(thread, column, sum, part, {});
    }
  });
}

// Folds the block's teams together by halves, and has the first team write the result.
template <class T, bool kAligned>
__device__ __forceinline__ void flush_column_sums(const RowThread<T, kAligned>& thread) {
#pragma unroll 1
  for (int half = blockDim.x / 2; half >= thread.grid.plan.team_threads; half /= 2) {
    __syncthreads();  // the upper half's sums are complete
    if (threadIdx.x >= half) continue;
    for_each_sum_cell(thread, [&](int /*column*/, int /*sum*/, int /*part*/, float4* cell) {
      const float4 own = *cell;
      const float4 other = cell[half];
      *cell = {own.x + other.x, own.y + other.y, own.z + other.z, own.w + other.w};
    });
  }
  if (thread.team > 0) return;
  for_each_sum_cell(thread, [&](int column, int sum, int part, const float4* cell) {
    write_partial_sums(thread, column, sum, part, *cell);
  });
}

}  // namespace stepfuse::cuda
