// Passing a value from each block of a cluster to all of them.
//
// Each block stores its value into every block's inbox, and the store itself counts towards that
// inbox's barrier. A cluster-wide barrier would do, but it waits for all of a thread's earlier
// global stores and empties the L1 cache, which costs wide rows a fifth of their speed.
#pragma once

#include <cstdint>

#include "cuda/async_copy.cuh"
#include "cuda/row_plan.h"

namespace stepfuse::cuda {

// Lives in shared memory.
class ClusterExchange {
 public:
  // Every thread calls this first thing.
  __device__ __forceinline__ void open() {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      for (uint64_t& barrier : barriers_) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(&barrier))
                     : "memory");
      }
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  // Returns every block's value, by rank. `round` counts from 0, with a block barrier before each.
  // A block can be at most one round ahead of another, so two inboxes are enough.
  __device__ __forceinline__ const Packet* share(Packet value, int rank, int blocks,
                                                 unsigned round) {
    Packet* inbox = inboxes_[round % 2];
#if __CUDA_ARCH__ >= 900
    // Only now must the other blocks have started.
    if (round == 0) asm volatile("barrier.cluster.wait;" ::: "memory");
    const unsigned barrier = shared_address(&barriers_[round % 2]);
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                   "r"(blocks * static_cast<int>(sizeof(Packet)))
                   : "memory");
    }
    if (threadIdx.x < blocks) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, "
          "%4}, "
          "[%5];" ::"r"(in_block(shared_address(inbox + rank), threadIdx.x)),
          "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w),
          "r"(in_block(barrier, threadIdx.x))
          : "memory");
    }
    while (!has_completed(barrier, round / 2 % 2)) {
    }
#endif
    return inbox;
  }

 private:
#if __CUDA_ARCH__ >= 900
  __device__ __forceinline__ static unsigned in_block(unsigned address, unsigned rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
  }

  __device__ __forceinline__ static bool has_completed(unsigned barrier, unsigned phase) {
    unsigned done;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, "
        "p; }"
        : "=r"(done)
        : "r"(barrier), "r"(phase)
        : "memory");
    return done != 0;
  }
#endif

  Packet inboxes_[2][kMaxClusterBlocks];
  uint64_t barriers_[2];
};

}  // namespace stepfuse::cuda
