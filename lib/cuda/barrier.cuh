// Hopper's ways for the blocks of a cluster to wait for each other, and for copies. Code for
// earlier GPUs may name them, but must not reach them, since there they do nothing.
#pragma once

#include <cstdint>

#include "cuda/async_copy.cuh"

#if __CUDA_ARCH__ >= 900
#define STEPFUSE_CLUSTER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define STEPFUSE_CLUSTER_ASM(...)
#endif

namespace stepfuse::cuda {

// The two halves of a barrier for all of a cluster's threads. It says that they have got so far,
// and that their Barriers are open, but orders no other memory: that would wait for all earlier
// stores.
__device__ __forceinline__ void arrive_in_cluster() {
  STEPFUSE_CLUSTER_ASM("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void await_cluster() {
  STEPFUSE_CLUSTER_ASM("barrier.cluster.wait;" ::: "memory");
}

// An mbarrier, in shared memory. A phase ends when all its arrivals and expected bytes have come.
// A `rank` names the block of the cluster whose copy of the barrier, and of `to`, is meant.
class Barrier {
 public:
  __device__ __forceinline__ void open(int arrivals) {
    STEPFUSE_CLUSTER_ASM("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                         "r"(arrivals)
                         : "memory");
    STEPFUSE_CLUSTER_ASM("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ __forceinline__ void arrive_expecting(int bytes) {
    STEPFUSE_CLUSTER_ASM(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  __device__ __forceinline__ void arrive(unsigned rank) {
    STEPFUSE_CLUSTER_ASM("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(this, rank))
                         : "memory");
  }

  // Stores a packet, whose bytes count towards the phase.
  __device__ __forceinline__ void deliver(unsigned rank, Packet* to, Packet value) {
    STEPFUSE_CLUSTER_ASM(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4},"
        " [%5];" ::"r"(in_block(to, rank)),
        "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(in_block(this, rank))
        : "memory");
  }

  // Waits for the end of the latest phase whose number has this parity. Phase -1 has ended.
  __device__ __forceinline__ void await(unsigned parity) {
    STEPFUSE_CLUSTER_ASM(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        " @!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }

 private:
  __device__ __forceinline__ static unsigned in_block(const void* own, unsigned rank) {
    unsigned address = shared_address(own);
    STEPFUSE_CLUSTER_ASM("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
  }

  uint64_t state_;
};

}  // namespace stepfuse::cuda
