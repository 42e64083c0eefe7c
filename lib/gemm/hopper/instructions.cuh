// The instructions of sm_90a that the Hopper kernel is built from. NVIDIA's PTX manual defines
// them.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/tensor_map.cuh"

namespace stepfuse::cuda::hopper {

__device__ __forceinline__ unsigned rank_in_cluster() {
  unsigned rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// As copy_async, of four bytes.
__device__ __forceinline__ void copy_word_async(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

// As copy_box, to both blocks of a cluster.
__device__ __forceinline__ void copy_box_to_pair(void* to, const CUtensorMap& map, int2 at,
                                                 Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(at.x), "r"(at.y), "h"(uint16_t{3})
      : "memory");
}

// The same from a tensor of rank 5, whole in its middle dimensions.
__device__ __forceinline__ void copy_box_to_pair(void* to, const CUtensorMap& map, int innermost,
                                                 int outermost, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %4, %4, %5}], [%2], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(innermost), "r"(0), "r"(outermost),
      "h"(uint16_t{3})
      : "memory");
}

// The rows of a and b run along the sum, except that a transposed b is four squares of 64 by 64,
// whose columns do. Every row in shared memory is 128 bytes, swizzled.
enum class Operands : uint8_t { kInt8, kBf16, kBf16Transposed };

// A warpgroup's 64 by 256 sums, which tensor cores add to while the threads go on.
struct WarpgroupSums {
  std::array<int32_t, 128> sums;  // or with BF16 operands, the bits of floats

  // Adds the product of two tiles, or starts again with it.
  template <Operands kOperands>
  __device__ __forceinline__ void start_product(const void* a, const void* b, bool add) {
    constexpr bool kTransposed = kOperands == Operands::kBf16Transposed;
    constexpr uint64_t kSquaresApart = uint64_t{64 * 128 / 16} << 16;
    const uint64_t a_descriptor = describe(a);
    const uint64_t b_descriptor = describe(b) | (kTransposed ? kSquaresApart : 0);
    begin();
    // A descriptor's address is in units of 16 bytes. An instruction takes 32 bytes, or 16 rows.
    unrolled<4>([&](int i) {
      multiply<kOperands>(a_descriptor + 2 * i, b_descriptor + (kTransposed ? 128 : 2) * i,
                          add || i > 0);
    });
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  // Adds the product of two tiles' first few quarters, and waits for it.
  __device__ __forceinline__ void add_bf16(const void* a, const void* b, int quarters) {
#pragma unroll 1
    for (int i = 0; i < quarters; ++i) {
      begin();
      multiply<Operands::kBf16>(describe(a) + 2 * i, describe(b) + 2 * i, /*add=*/true);
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
      await_product();
    }
  }

  __device__ __forceinline__ void await_product() {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin();
  }

  // Holds the sums in their registers here. The compiler does not know when tensor cores change
  // them.
  __device__ __forceinline__ void pin() {
    unrolled<128>([&](int i) { asm volatile("" : "+r"(sums[i])::"memory"); });
  }

 private:
  __device__ __forceinline__ void begin() {
    pin();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  }

  __device__ __forceinline__ static uint64_t describe(const void* tile) {
    constexpr uint64_t kEightRowsApart = uint64_t{8 * 128 / 16} << 32;
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    return (shared_address(tile) & 0x3ffff) / 16 | kEightRowsApart | kSwizzle128;
  }

#define STEPFUSE_4_SUMS(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define STEPFUSE_16_SUMS(i) \
  STEPFUSE_4_SUMS(i), STEPFUSE_4_SUMS(i + 4), STEPFUSE_4_SUMS(i + 8), STEPFUSE_4_SUMS(i + 12)
// Ten operands whose numbers begin with these digits.
#define STEPFUSE_10_OPERANDS(tens)                                                        \
  "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens \
  "6, %" #tens "7, %" #tens "8, %" #tens "9, "

// clang-format off
#define STEPFUSE_WGMMA(types, options)                                                        \
  asm volatile(                                                                               \
      "{ .reg .pred add; setp.ne.b32 add, %130, 0;"                                           \
      " wgmma.mma_async.sync.aligned.m64n256" types " {"                                      \
      STEPFUSE_10_OPERANDS() STEPFUSE_10_OPERANDS(1) STEPFUSE_10_OPERANDS(2)                  \
      STEPFUSE_10_OPERANDS(3) STEPFUSE_10_OPERANDS(4) STEPFUSE_10_OPERANDS(5)                 \
      STEPFUSE_10_OPERANDS(6) STEPFUSE_10_OPERANDS(7) STEPFUSE_10_OPERANDS(8)                 \
      STEPFUSE_10_OPERANDS(9) STEPFUSE_10_OPERANDS(10) STEPFUSE_10_OPERANDS(11)               \
      "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, add" options "; }"        \
      : STEPFUSE_16_SUMS(0), STEPFUSE_16_SUMS(16), STEPFUSE_16_SUMS(32), STEPFUSE_16_SUMS(48), \
        STEPFUSE_16_SUMS(64), STEPFUSE_16_SUMS(80), STEPFUSE_16_SUMS(96), STEPFUSE_16_SUMS(112) \
      : "l"(a), "l"(b), "r"(int{add}))
  // clang-format on

  // The options are the signs of a and b, and whether each is transposed.
  template <Operands kOperands>
  __device__ __forceinline__ void multiply(uint64_t a, uint64_t b, bool add) {
    if constexpr (kOperands == Operands::kInt8) {
      STEPFUSE_WGMMA("k32.s32.s8.s8", "");
    } else if constexpr (kOperands == Operands::kBf16) {
      STEPFUSE_WGMMA("k16.f32.bf16.bf16", ", 1, 1, 0, 0");
    } else {
      STEPFUSE_WGMMA("k16.f32.bf16.bf16", ", 1, 1, 0, 1");
    }
  }

#undef STEPFUSE_WGMMA
#undef STEPFUSE_4_SUMS
#undef STEPFUSE_16_SUMS
#undef STEPFUSE_10_OPERANDS
};

}  // namespace stepfuse::cuda::hopper
