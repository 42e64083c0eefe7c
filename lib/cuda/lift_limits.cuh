#pragma once

#include <atomic>

#include "cuda/launch.cuh"
#include "cuda/row_plan.h"

namespace stepfuse::cuda {

// Lifts a kernel's limits on shared memory and cluster size, once for each device.
template <auto kKernel>
void lift_limits(const Device& device, int static_shared_bytes = kRowStaticSharedBytes) {
  static std::atomic<uint64_t> lifted_shared{0};
  static std::atomic<uint64_t> lifted_cluster{0};
  const auto lift = [&](std::atomic<uint64_t>& lifted, cudaFuncAttribute limit, int value) {
    const uint64_t bit = device.number() < 64 ? uint64_t{1} << device.number() : 0;
    if ((lifted.load() & bit) != 0) return;
    check(cudaFuncSetAttribute(kKernel, limit, value), "configuring a kernel");
    lifted |= bit;
  };
  lift(lifted_shared, cudaFuncAttributeMaxDynamicSharedMemorySize,
       device.limits().max_shared_bytes - static_shared_bytes);
  if (device.limits().max_cluster_blocks > 1) {
    lift(lifted_cluster, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  }
}

}  // namespace stepfuse::cuda
