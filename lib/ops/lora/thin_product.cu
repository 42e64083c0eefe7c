// A block makes 64 sums for each of up to 48 ranks, over one part of the terms. Its warps take
// turns along the terms, and feed tensor cores straight from their loads. Their sums are added in
// a fixed order, so results repeat bit for bit.
#include "cuda/launch.cuh"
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
constexpr int kChunk = 32;  // of terms: a packet of factors for each lane of a quad

template <int kCount>
struct Words : std::array<uint32_t, kCount> {};

// The I8 values in these two bytes of the words, as BF16. (128 + low bits) - (128 + sign bit) is
// exact.
__device__ __forceinline__ uint32_t widened_pair(uint32_t first, uint32_t second, int selector) {
  const uint32_t bytes = __byte_perm(first, second, selector);
  const auto low = bit_cast<__nv_bfloat162>((bytes & 0x007f007fU) | 0x43004300U);
  const auto sign = bit_cast<__nv_bfloat162>((bytes & 0x00800080U) | 0x43004300U);
  return bit_cast<uint32_t>(__hsub2(low, sign));
}

// Zeros unless it is wanted. No value is read twice, and the factors should stay in the L1 cache.
template <int kWords>
__device__ __forceinline__ Words<kWords> stream(const void* from, bool wanted) {
  Words<kWords> words{};
  if (!wanted) return words;
  if constexpr (kWords == 4) {
    asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(from));
  } else {
    asm volatile("ld.global.L1::no_allocate.L2::128B.v2.b32 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "l"(from));
  }
  return words;
}

// A lane's share of 8 KiB of the matrix. operand() gives four terms of one slice: a half of those
// that begin at first_term(chunk).
template <class T, SumAlong kAlong>
class Step;

// A quad reads adjacent packets of one row of each slice.
template <class T>
class Step<T, SumAlong::kRows> {
 public:
  static constexpr int kTerms = 128 / sizeof(T);

  __device__ __forceinline__ Step(const ThinProduct& product, int first_row, int first, int end) {
    const int lane = threadIdx.x % kWarp;
    unrolled<kSlices * 2>([&](int i) {
      const int row = first_row + i / 2 * 8 + lane / 4;
      const int column = first + (i % 2 * 4 + lane % 4) * cuda::kLanes<T>;
      words_[i / 2][i % 2] =
          stream<4>(product.matrix.pointer<T>(row) + column, row < product.rows && column < end);
    });
  }

  __device__ __forceinline__ static int first_term(int chunk) {
    const int quad_lane = threadIdx.x % 4;
    if (sizeof(T) == 2) return chunk * kChunk + quad_lane * 8;
    return chunk / 2 * 2 * kChunk + quad_lane * 16 + chunk % 2 * 8;
  }
  __device__ __forceinline__ static int result(int slice, int column) { return slice * 8 + column; }

  __device__ __forceinline__ uint2 operand(int slice, int chunk, int half) const {
    if constexpr (sizeof(T) == 2) {
      return {words_[slice][chunk][2 * half], words_[slice][chunk][2 * half + 1]};
    } else {
      const uint32_t four = words_[slice][chunk / 2][chunk % 2 * 2 + half];
      return {widened_pair(four, four, 0x0100), widened_pair(four, four, 0x0302)};
    }
  }

 private:
  Words<4> words_[kSlices][2];
};

// A lane reads eight adjacent columns, one for each slice, of eight rows in each chunk.
template <class T>
class Step<T, SumAlong::kColumns> {
 public:
  static constexpr int kTerms = 128 / sizeof(T);

  __device__ __forceinline__ Step(const ThinProduct& product, int left, int first, int end) {
    const int column = left + threadIdx.x % kWarp / 4 * kSlices;
    unrolled<kTerms / 4>([&](int i) {
      const int row = first + first_term(i / 8) + i % 8;
      words_[i / 8][i % 8] = stream<kWords>(product.matrix.pointer<T>(row) + column,
                                            row < end && column < product.width);
    });
  }

  __device__ __forceinline__ static int first_term(int chunk) {
    return chunk * kChunk + threadIdx.x % 4 * 8;
  }
  __device__ __forceinline__ static int result(int slice, int column) {
    return column * kSlices + slice;
  }

  __device__ __forceinline__ uint2 operand(int slice, int chunk, int half) const {
    const auto pair = [&](int row) {
      const uint32_t upper = words_[chunk][row][slice * sizeof(T) / 4];
      const uint32_t lower = words_[chunk][row + 1][slice * sizeof(T) / 4];
      if (sizeof(T) == 2) return __byte_perm(upper, lower, slice % 2 == 0 ? 0x5410 : 0x7632);
      return widened_pair(upper, lower, 0x0400 + slice % 4 * 0x0101);
    };
    return {pair(4 * half), pair(4 * half + 2)};
  }

 private:
  static constexpr int kWords = kSlices * sizeof(T) / 4;

  Words<kWords> words_[kTerms / kChunk][8];
};

// x numbers the tiles of all groups, y is the part, and z picks the ranks within a group.
template <class T, SumAlong kAlong, int kBands>
__global__ void __launch_bounds__(kWarps* kWarp, kBands == 1 ? 2 : 1)
    thin_kernel(const __grid_constant__ ThinProduct product) {
  using Loaded = Step<T, kAlong>;
  __shared__ float warp_sums[kWarps][kBand][kTile + 1];
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  int group = 0;
  int64_t tile = blockIdx.x;
  while (tile * kTile >= product.results_of(group).size())
    tile -= ceil_div(product.results_of(group++).size(), kTile);
  const int first_result = product.results_of(group).begin + tile * kTile;
  const Span terms = product.terms_of(group);
  const int end = terms.end;
  const int first_rank = group * product.groups.ranks + blockIdx.z * kBands * kBand;
  const int last_rank = (group + 1) * product.groups.ranks - 1;
  cuda::admit_next_kernel();
  cuda::await_earlier_kernels();

  float sums[kBands][kSlices][4]{};
#pragma unroll 1
  for (int first = terms.begin + (blockIdx.y * kWarps + warp) * Loaded::kTerms; first < end;
       first += gridDim.y * kWarps * Loaded::kTerms) {
    const Loaded step(product, first_result, first, end);
    unrolled<Loaded::kTerms / kChunk>([&](int chunk) {
      // Spare ranks repeat the last.
      Packet factors[kBands][2];
      unrolled<2 * kBands>([&](int i) {
        const BF16* row =
            product.factors.pointer<BF16>(min(first_rank + 8 * i + lane / 4, last_rank));
        factors[i / 2][i % 2] =
            *reinterpret_cast<const Packet*>(row + first + Loaded::first_term(chunk));
      });
      unrolled<2 * kSlices>([&](int i) {
        const int half = i / kSlices;
        const auto half_of = [&](Packet p) {
          return half == 0 ? uint2{p.x, p.y} : uint2{p.z, p.w};
        };
        const uint2 operand = step.operand(i % kSlices, chunk, half);
        unrolled<kBands>([&](int band) {
          cuda::multiply_add_bf16(sums[band][i % kSlices], half_of(factors[band][0]),
                                  half_of(factors[band][1]), operand);
        });
      });
    });
  }

  const Rows out = product.sums.from(blockIdx.y * product.groups.count * product.groups.ranks);
  unrolled<kBands>([&](int band) {
    if (band > 0) __syncthreads();
    unrolled<kSlices * 4>([&](int i) {
      warp_sums[warp][i % 4 / 2 * 8 + lane / 4][Loaded::result(i / 4, lane % 4 * 2 + i % 2)] =
          sums[band][i / 4][i % 4];
    });
    __syncthreads();
    unrolled<kBand * kTile / (kWarps * kWarp)>([&](int i) {
      const int row = (i * kWarps * kWarp + threadIdx.x) / kTile;
      const int column = threadIdx.x % kTile;
      float total = 0;
      unrolled<kWarps>([&](int other) { total += warp_sums[other][row][column]; });
      if (const int rank = first_rank + band * kBand + row; rank <= last_rank)
        out.pointer<float>(rank)[first_result + column] = total;
    });
  });
}

template <class T, SumAlong kAlong>
int launch_thin(const CudaCall& call, const ThinProduct& product) {
  const int64_t bands = ceil_div(product.groups.ranks, kBand);
  const int64_t passes = ceil_div(bands, kMaxBands);
  int64_t tiles = 0;
  for (int group = 0; group < product.groups.count; ++group)
    tiles += ceil_div(product.results_of(group).size(), kTile);
  const std::array kernels{thin_kernel<T, kAlong, 1>, thin_kernel<T, kAlong, 2>,
                           thin_kernel<T, kAlong, kMaxBands>};
  const dim3 grid(tiles, product.most_parts(), passes);
  cuda::launch(call, kernels[ceil_div(bands, passes) - 1], {grid, kWarps * kWarp}, product);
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
