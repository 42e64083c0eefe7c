// A block makes 64 sums for each of up to 48 ranks, over one part of the terms. It copies 128 terms
// at a time into a ring of stages, and each warp multiplies 16 of them on its tensor cores. The
// warps' sums are added in a fixed order, so results repeat bit for bit.
#include "cuda/async_copy.cuh"
#include "cuda/lift_limits.cuh"
#include "cuda/mma.cuh"
#include "ops/lora/thin_product.h"

namespace stepfuse {
namespace {

using cuda::kWarp;
using cuda::Packet;
using cuda::unrolled;

constexpr int kWarps = 8;
constexpr int kTile = ThinProduct::kTile;
constexpr int kSlices = kTile / 8;  // of the tile: one instruction's width
constexpr int kBand = 16;           // of ranks: one instruction's height
constexpr int kMaxBands = 3;
constexpr int kThreads = kWarps * kWarp;
constexpr int kTerms = kWarps * 16;     // of a stage
constexpr int kSharedBytes = 96 << 10;  // which the smallest GPUs have, and Hopper has twice

// The I8 values in these two bytes of the words, as BF16. (128 + low bits) - (128 + sign bit) is
// exact.
__device__ __forceinline__ uint32_t widened_pair(uint32_t first, uint32_t second, int selector) {
  const uint32_t bytes = __byte_perm(first, second, selector);
  // Written in C++, this would be two instructions, each with one constant.
  const auto plus_128 = [&](uint32_t mask) {
    uint32_t bits;
    asm("lop3.b32 %0, %1, %2, 0x43004300, 0xea;" : "=r"(bits) : "r"(bytes), "r"(mask));
    return bit_cast<__nv_bfloat162>(bits);
  };
  return bit_cast<uint32_t>(__hsub2(plus_128(0x007f007f), plus_128(0x00800080)));
}

// The first of the four terms of a stage that this lane gives its tensor core.
__device__ __forceinline__ int first_term() {
  return threadIdx.x / kWarp * 16 + threadIdx.x % 4 * 4;
}

// Part of a matrix in shared memory. The swizzle keeps a warp's reads in different banks.
template <class T, int kRows, int kColumns, bool kRowsAreTerms>
class Tile {
 public:
  // A thread's part in copying tiles that are `step` terms apart. Beyond `rows` and `columns` lie
  // zeros.
  class Copier {
   public:
    __device__ __forceinline__ Copier(const Rows& matrix, int top, int left, int rows, int columns,
                                      int step)
        : stride_(matrix.stride), step_(step) {
      const int row = threadIdx.x / kAcross;
      const int column = threadIdx.x % kAcross * cuda::kLanes<T>;
      next_ = matrix.pointer<T>(top + row) + left + column;
      rows_left_ = rows - top - row;
      columns_left_ = columns - left - column;
      index_ = index(row, column);
    }

    __device__ __forceinline__ void request_next(Tile& tile) {
      constexpr int kRowsAtOnce = kThreads / kAcross;
      unrolled<kRows / kRowsAtOnce>([&](int i) {
        const bool inside = i * kRowsAtOnce < rows_left_ && columns_left_ > 0;
        cuda::copy_async(&tile.packets_[index_] + i * kThreads, next_ + i * kRowsAtOnce * stride_,
                         inside ? sizeof(Packet) : 0);
      });
      next_ += kRowsAreTerms ? step_ * stride_ : step_;
      (kRowsAreTerms ? rows_left_ : columns_left_) -= step_;
    }

   private:
    const T* next_;
    int64_t stride_;
    int step_;
    int rows_left_;
    int columns_left_;
    int index_;
  };

  // `eights` of rows further down, where the swizzle is the same unless the rows are terms.
  template <class Words>
  __device__ __forceinline__ Words read(int row, int column, int eights = 0) const {
    const Packet* const packet = &packets_[index(row, column)] + eights * 8 * kAcross;
    return *reinterpret_cast<const Words*>(reinterpret_cast<const T*>(packet) +
                                           column % cuda::kLanes<T>);
  }

 private:
  static constexpr int kAcross = kColumns / cuda::kLanes<T>;

  __device__ __forceinline__ static int index(unsigned row, unsigned column) {
    const unsigned swizzle = kRowsAreTerms ? row / 4 % 4 * 2 : row * sizeof(T) % 8;
    return (row * kAcross + column / cuda::kLanes<T>)^swizzle;
  }

  Packet packets_[kRows * kAcross];
};

using Operands = std::array<uint2, kSlices>;

// A stage's share of the large matrix. result() is the sum that a slice's column belongs to.
template <class T, SumAlong kAlong>
struct Large;

template <class T>
struct Large<T, SumAlong::kRows> {
  Tile<T, kTile, kTerms, false> tile;

  __device__ __forceinline__ static auto copier(const ThinProduct& product, int first_result,
                                                int first, int end, int step) {
    return typename decltype(tile)::Copier(product.matrix, first_result, first, product.rows, end,
                                           step);
  }

  __device__ __forceinline__ static int result(int slice, int column) { return slice * 8 + column; }

  __device__ __forceinline__ Operands operands() const {
    Operands all;
    unrolled<kSlices>([&](int slice) {
      const int row = threadIdx.x % kWarp / 4;
      if constexpr (sizeof(T) == 2) {
        all[slice] = tile.template read<uint2>(row, first_term(), slice);
      } else {
        const auto four = tile.template read<uint32_t>(row, first_term(), slice);
        all[slice] = {widened_pair(four, four, 0x0100), widened_pair(four, four, 0x0302)};
      }
    });
    return all;
  }
};

// A lane reads eight adjacent columns, one for each slice, and transposes them.
template <class T>
struct Large<T, SumAlong::kColumns> {
  Tile<T, kTerms, kTile, true> tile;

  __device__ __forceinline__ static auto copier(const ThinProduct& product, int first_result,
                                                int first, int end, int step) {
    return typename decltype(tile)::Copier(product.matrix, first, first_result, end, product.width,
                                           step);
  }

  __device__ __forceinline__ static int result(int slice, int column) {
    return column * kSlices + slice;
  }

  __device__ __forceinline__ Operands operands() const {
    struct alignas(kSlices * sizeof(T)) Row {
      uint32_t words[kSlices * sizeof(T) / 4];
    } rows[4];
    unrolled<4>([&](int i) {
      rows[i] = tile.template read<Row>(first_term() + i, result(0, threadIdx.x % kWarp / 4));
    });
    Operands all;
    unrolled<kSlices>([&](int slice) {
      const auto pair = [&](int row) {
        const uint32_t upper = rows[row].words[slice * sizeof(T) / 4];
        const uint32_t lower = rows[row + 1].words[slice * sizeof(T) / 4];
        if (sizeof(T) == 2) return __byte_perm(upper, lower, slice % 2 == 0 ? 0x5410 : 0x7632);
        return widened_pair(upper, lower, 0x0400 + slice % 4 * 0x0101);
      };
      all[slice] = {pair(0), pair(2)};
    });
    return all;
  }
};

// x numbers the tiles of all groups, y is the part, and z picks the ranks within a group.
template <class T, SumAlong kAlong, int kBands>
__global__ void __launch_bounds__(kThreads, kBands < kMaxBands ? 2 : 1)
    thin_kernel(const __grid_constant__ ThinProduct product) {
  using Factors = Tile<BF16, kBands * kBand, kTerms, false>;
  struct Stage {
    Large<T, kAlong> large;
    Factors factors;
  };
  constexpr int kStages = kSharedBytes / sizeof(Stage);
  extern __shared__ Packet memory[];
  Stage* const stages = reinterpret_cast<Stage*>(memory);
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  int group = 0;
  int64_t tile = blockIdx.x;
  while (tile * kTile >= product.results_of(group).size())
    tile -= ceil_div(product.results_of(group++).size(), kTile);
  const int first_result = product.results_of(group).begin + tile * kTile;
  const Interval terms = product.terms_of(group);
  const int end = terms.end;
  const int first_rank = group * product.groups.ranks + blockIdx.z * kBands * kBand;
  const int last_rank = (group + 1) * product.groups.ranks - 1;
  cuda::admit_next_kernel();
  if (!product.overlaps) cuda::await_earlier_kernels();

  const int stride = gridDim.y * kTerms;
  const int begin = terms.begin + blockIdx.y * kTerms;
  auto large = Large<T, kAlong>::copier(product, first_result, begin, end, stride);
  typename Factors::Copier factors(product.factors, first_rank, begin, last_rank + 1, end, stride);
  const auto request = [&](int first, int stage) {
    if (first < end) {
      large.request_next(stages[stage].large.tile);
      factors.request_next(stages[stage].factors);
    }
    cuda::end_copy_batch();
  };
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) request(begin + stage * stride, stage);

  float sums[kBands][kSlices][4]{};
#pragma unroll 1
  for (int first = begin, stage = 0; first < end; first += stride, stage = (stage + 1) % kStages) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    __syncthreads();
    request(first + (kStages - 1) * stride, (stage + kStages - 1) % kStages);
    const Operands operands = stages[stage].large.operands();
    unrolled<kBands>([&](int band) {
      const Factors& tile = stages[stage].factors;
      const auto upper = tile.template read<uint2>(lane / 4, first_term(), 2 * band);
      const auto lower = tile.template read<uint2>(lane / 4, first_term(), 2 * band + 1);
      unrolled<kSlices>([&](int slice) {
        cuda::multiply_add_bf16(sums[band][slice], upper, lower, operands[slice]);
      });
    });
  }

  auto* const warp_sums = reinterpret_cast<float(*)[kBand][kTile + 1]>(memory);
  const Rows out = product.sums.from(blockIdx.y * product.groups.count * product.groups.ranks);
  unrolled<kBands>([&](int band) {
    __syncthreads();
    unrolled<kSlices * 4>([&](int i) {
      warp_sums[warp][i % 4 / 2 * 8 + lane / 4]
               [Large<T, kAlong>::result(i / 4, lane % 4 * 2 + i % 2)] = sums[band][i / 4][i % 4];
    });
    __syncthreads();
    unrolled<kBand * kTile / kThreads>([&](int i) {
      const int row = (i * kThreads + threadIdx.x) / kTile;
      const int column = threadIdx.x % kTile;
      float total = 0;
      unrolled<kWarps>([&](int other) { total += warp_sums[other][row][column]; });
      if (const int rank = first_rank + band * kBand + row; rank <= last_rank)
        out.pointer<float>(rank)[first_result + column] = total;
    });
  });
  // The next kernel takes this one's end for the end of all before it. Any block but the last
  // would keep others from its place by waiting.
  if (blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y && blockIdx.z + 1 == gridDim.z)
    cuda::await_earlier_kernels();
}

template <auto kKernel>
void launch_kernel(const CudaCall& call, const dim3& grid, const ThinProduct& product) {
  cuda::lift_limits<kKernel>(call.device, /*static_shared_bytes=*/0);
  cuda::launch(call, kKernel, {grid, kThreads, kSharedBytes}, product);
}

template <class T, SumAlong kAlong>
int launch_thin(const CudaCall& call, const ThinProduct& product) {
  const int64_t bands = ceil_div(product.groups.ranks, kBand);
  const int64_t passes = ceil_div(bands, kMaxBands);
  const std::array launchers{launch_kernel<thin_kernel<T, kAlong, 1>>,
                             launch_kernel<thin_kernel<T, kAlong, 2>>,
                             launch_kernel<thin_kernel<T, kAlong, kMaxBands>>};
  launchers[ceil_div(bands, passes) - 1](call, dim3(product.tiles(), product.most_parts(), passes),
                                         product);
  return product.most_parts();
}

template <class T>
int launch_thin(const CudaCall& call, const ThinProduct& product) {
  return product.along == SumAlong::kRows ? launch_thin<T, SumAlong::kRows>(call, product)
                                          : launch_thin<T, SumAlong::kColumns>(call, product);
}

}  // namespace

int multiply_in_parts(CudaCall call, const ThinProduct& product) {
  const Rows& matrix = product.matrix;
  if (matrix.dtype == DType::kI8) return launch_thin<int8_t>(call, product);
  // With more ranks the kernel would read the matrix again, and cuBLASLt's tiles fill up.
  const bool suits = matrix.dtype == DType::kBF16 && cuda::is_aligned(matrix) &&
                     product.width % cuda::kLanes<BF16> == 0 &&
                     product.groups.ranks <= kMaxBands * kBand;
  return suits ? launch_thin<BF16>(call, product) : multiply_by_gemm(call, product);
}

}  // namespace stepfuse
