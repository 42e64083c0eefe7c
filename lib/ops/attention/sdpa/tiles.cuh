// Tiles of heads in shared memory, and a warp's two products with them.
//
// Sums are held as tensor cores hold them: in each block of 16 rows by 8 columns, lane 4 g + t has
// columns 2 t and 2 t + 1 of row g, and then of row g + 8. F32 keeps that layout, with plain
// arithmetic.
#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/launch.cuh"
#include "cuda/mma.cuh"
#include "ops/attention/sdpa/op.h"

namespace stepfuse::sdpa {

using cuda::kLanes;
using cuda::kWarp;
using cuda::Packet;
using cuda::unrolled;

inline constexpr int kWarpRows = 16;
// The tokens that a block meets at a time.
inline constexpr int kMet = 32;

template <int kColumns>
using Sums = std::array<cuda::Floats<4>, kColumns / 8>;

__device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }
// Of a lane's sum number `i` in a block.
__device__ __forceinline__ int row_of_sum(int i) { return lane() / 4 + i / 2 * 8; }
__device__ __forceinline__ int column_of_sum(int block, int i) {
  return 8 * block + lane() % 4 * 2 + i % 2;
}

// Calls body(block, i) for each of a lane's sums.
template <int kColumns, class Body>
__device__ __forceinline__ void for_each_sum(const Body& body) {
  unrolled<kColumns / 8>([&](int block) { unrolled<4>([&](int i) { body(block, i); }); });
}

// Heads, padded with zeros. A warp sums kMaxDim of their columns at most.
template <class T, int kMaxDim>
class Tile {
 public:
  static constexpr int depth_of(int head_dim) { return round_up(head_dim, 16); }
  // An odd number of packets, so that eight rows lie in different banks.
  static constexpr int stride_of(int head_dim) { return depth_of(head_dim) + kLanes<T>; }

  __device__ Tile(T* memory, int head_dim) : memory_(memory), head_dim_(head_dim) {}
  __device__ Tile from(int row) const { return {at(row, 0), head_dim_}; }

  // The whole block starts loading `rows` rows. Those beyond the tokens become zeros.
  __device__ void load(int rows, const Rows& from, Span tokens) const {
    constexpr int kPackets = kMaxDim / kLanes<T>;
    const bool is_aligned = reinterpret_cast<uintptr_t>(from.data) % sizeof(Packet) == 0 &&
                            from.stride % kLanes<T> == 0;
#pragma unroll 1
    for (int packet = threadIdx.x; packet < rows * kPackets; packet += blockDim.x) {
      const int row = packet / kPackets;
      for (int first = packet % kPackets * kLanes<T>; first < depth(); first += kMaxDim) {
        const int count = row < tokens.size() ? max(min(head_dim_ - first, kLanes<T>), 0) : 0;
        const T* source = from.pointer<T>(0);
        if (count > 0) source = from.pointer<T>(tokens.first + row) + first;
        T* const to = at(row, first);
        if (is_aligned) {
          cuda::copy_async(reinterpret_cast<Packet*>(to), source, count * sizeof(T));
        } else {
          for (int i = 0; i < kLanes<T>; ++i) to[i] = i < count ? source[i] : T{};
        }
      }
    }
    cuda::end_copy_batch();
  }

  // This tile's first 16 rows times the transpose of the other's kMet. The roundings are the same
  // in every kernel, and whichever tile is the other.
  __device__ Sums<kMet> dots(const Tile& other) const {
    Sums<kMet> sums{};
    if constexpr (std::is_same_v<T, float>) {
      for (int k = 0; k < depth(); k += 4) {
        for_each_sum<kMet>([&](int block, int i) {
          const float4 a = *reinterpret_cast<const float4*>(at(row_of_sum(i), k));
          const float4 b = *reinterpret_cast<const float4*>(other.at(column_of_sum(block, i), k));
          sums[block][i] += fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, a.w * b.w)));
        });
      }
    } else {
#pragma unroll 4
      for (int k = 0; k < depth(); k += 16) {
        const Packet a = fragments<false>(lane() % 16, k + lane() / 16 * 8);
        unrolled<kMet / 16>([&](int pair) {
          const int row = 16 * pair + lane() / 16 * 8 + lane() % 8;
          multiply_add(&sums[2 * pair], a, other.fragments<false>(row, k + lane() / 8 % 2 * 8));
        });
      }
    }
    return sums;
  }

  // Adds the weights times this tile's kMet rows, from one column on, to the sums.
  __device__ void add_weighted(const Sums<kMet>& weights, int first, Sums<kMaxDim>& sums) const {
    const int columns = depth() - first;
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll 1
      for (int holder = 0; holder < 4; ++holder) {
        unrolled<kMet / 4>([&](int term) {
          const auto weight = [&](int half) {
            return __shfl_sync(cuda::kWholeWarp, weights[term / 2][2 * half + term % 2], holder, 4);
          };
          const std::array halves{weight(0), weight(1)};
          const float* const row = at(term / 2 * 8 + 2 * holder + term % 2, first);
          for_each_sum<kMaxDim>([&](int block, int i) {
            if (8 * block < columns) sums[block][i] += halves[i / 2] * row[column_of_sum(block, i)];
          });
        });
      }
    } else {
      std::array<Packet, kMet / 16> rounded;
      unrolled<kMet / 16>([&](int k) {
        rounded[k] =
            cuda::pack<T>(cuda::generate<8>([&](int i) { return weights[2 * k + i / 4][i % 4]; }));
      });
      unrolled<kMaxDim / 16>([&](int pair) {
        if (16 * pair >= columns) return;
        unrolled<kMet / 16>([&](int k) {
          multiply_add(&sums[2 * pair], rounded[k],
                       fragments<true>(16 * k + lane() % 16, first + 16 * pair + lane() / 16 * 8));
        });
      });
    }
  }

 private:
  __device__ int depth() const { return depth_of(head_dim_); }
  __device__ T* at(int row, int column) const {
    return memory_ + row * stride_of(head_dim_) + column;
  }

  // Four blocks of 8 by 8. Each lane names one of their rows.
  template <bool kTransposed>
  __device__ Packet fragments(int row, int column) const {
    Packet words;
    const unsigned address = cuda::shared_address(at(row, column));
    if constexpr (kTransposed) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                   : "r"(address));
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                   : "r"(address));
    }
    return words;
  }

  // For two adjacent blocks of sums.
  __device__ static void multiply_add(cuda::Floats<4>* blocks, Packet a, Packet b) {
    unrolled<2>([&](int block) {
      float* const sums = blocks[block].data();
      const uint2 half = block == 0 ? uint2{b.x, b.y} : uint2{b.z, b.w};
      if constexpr (std::is_same_v<T, BF16>) {
        cuda::multiply_add_bf16(sums, {a.x, a.z}, {a.y, a.w}, half);
      } else {
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, "
            "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(half.x), "r"(half.y));
      }
    });
  }

  T* memory_;
  int head_dim_;
};

}  // namespace stepfuse::sdpa
