// What the Hopper kernel and the portable INT8 kernel share.
//
// Tensor cores give lane t of a quad the sums of b's rows 8 j + 2 t and the next, for each j. Both
// kernels shuffle each group of 32 rows of b as they load it, swapping j and t. A lane then has
// eight adjacent columns of the result, and stores them with no exchange between lanes.
#pragma once

#include "cuda/reduce.cuh"
#include "gemm/int8/product.h"

namespace stepfuse::cuda {

inline constexpr int kShuffledRows = 32;
inline constexpr int kOctet = 8;  // the adjacent columns that a lane has
using Octet = Floats<kOctet>;

// Its own inverse.
constexpr int shuffled_row(int row) { return (row & ~0x1e) | (row & 6) << 2 | (row >> 2 & 6); }

// A lane has 16 sums in each group of 32 columns: an octet of one row, and of the row 8 below.
constexpr int index_of_sum(int group, int half, int column) {
  return 16 * group + 4 * (column / 2) + 2 * half + column % 2;
}

// Tiles in bands of rows, column by column, so that those which run at the same time share
// their operands in the L2 cache.
struct TileOrder {
  int down;
  int across;
  int band_height;

  __host__ __device__ int64_t count() const { return int64_t{down} * across; }

  // x is the tile's column and y its row.
  __device__ int2 operator[](unsigned index) const {
    const int band = index / (band_height * across);
    const int within = index - band * band_height * across;
    const int height = min(band_height, down - band * band_height);
    // A band starts where the last one ended, with columns that are still in the cache.
    const int column = band % 2 == 0 ? within / height : across - 1 - within / height;
    return {column, band * band_height + within % height};
  }
};

__device__ __forceinline__ float sum_of_squares(const Octet& values) {
  float sum = 0;
  unrolled<kOctet>([&](int i) { sum += values[i] * values[i]; });
  return sum;
}

// The whole warp calls, with its lanes' sums.
__device__ __forceinline__ void store_warp_squares(float* to, float squares) {
  squares = reduce_lanes(squares, kWarp, Add{});
  if (threadIdx.x % kWarp == 0) *to = squares;
}

}  // namespace stepfuse::cuda
