// Hopper's ways for the blocks of a cluster to wait for each other, and for copies.
#pragma once

#include <cstdint>

#include "cuda/async_copy.cuh"

namespace stepfuse::cuda {

// Where another block of the cluster has what this one has at `own`, in shared memory.
__device__ __forceinline__ unsigned address_in_block(const void* own, unsigned rank) {
  unsigned address = shared_address(own);
#if __CUDA_ARCH__ >= 900
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
#endif
  return address;
}

#if __CUDA_ARCH__ >= 900 || !defined(__CUDA_ARCH__)

// Every thread of the cluster calls it. Afterwards each sees what the others wrote before.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// An mbarrier, in shared memory. A phase ends when all its arrivals and expected bytes have come.
class Barrier {
 public:
  // Other blocks may use it after the next barrier of the whole cluster.
  __device__ __forceinline__ void open(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  __device__ __forceinline__ void arrive_in_block(unsigned rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(this, rank))
                 : "memory");
  }

  // Stores a word in a block, and arrives at its barrier when the word is there.
  __device__ __forceinline__ void send(unsigned rank, unsigned* to, unsigned word) {
    const unsigned barrier = address_in_block(this, rank);
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], 4;" ::"r"(barrier)
                 : "memory");
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
            address_in_block(to, rank)),
        "r"(word), "r"(barrier)
        : "memory");
  }

  // Waits for the end of the latest phase whose number has this parity. Phase -1 has ended.
  __device__ __forceinline__ void await(unsigned parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        " @!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

 private:
  __device__ __forceinline__ unsigned address() const { return shared_address(&state_); }

  uint64_t state_;
};

#endif

}  // namespace stepfuse::cuda
