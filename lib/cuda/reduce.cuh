// Reductions in a fixed order across part of a warp, a block or a cluster. Every thread takes part
// and gets the result. A value is any trivially copyable struct of 32-bit words.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/packet.cuh"

namespace stepfuse::cuda {

struct Add {
  template <class Value>
  __device__ Value operator()(Value a, Value b) const {
    return a + b;
  }

  template <class Value, size_t kCount>
  __device__ auto operator()(std::array<Value, kCount> a,
                             const std::array<Value, kCount>& b) const {
    unrolled<kCount>([&](int i) { a[i] += b[i]; });
    return a;
  }
};

// Over each aligned group of `lanes` lanes, a power of two. The lanes in `callers` must call.
template <class Value, class Combine>
__device__ __forceinline__ Value reduce_lanes(Value value, int lanes, const Combine& combine,
                                              unsigned callers = kWholeWarp) {
  constexpr int kWords = sizeof(Value) / 4;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance >= lanes) break;
    auto words = bit_cast<std::array<uint32_t, kWords>>(value);
    unrolled<kWords>([&](int i) { words[i] = __shfl_xor_sync(callers, words[i], distance); });
    value = combine(value, bit_cast<Value>(words));
  }
  return value;
}

// Over up to 32 values in shared memory. Each warp repeats the work, which saves a barrier.
template <class Value, class Combine>
__device__ __forceinline__ Value reduce_parts(const Value* parts, int count, const Combine& combine,
                                              const Value& identity) {
  const int lanes = 1 << (32 - __clz(count - 1));
  const int part = threadIdx.x & (lanes - 1);
  return reduce_lanes(part < count ? parts[part] : identity, lanes, combine);
}

// `parts` is shared memory for a value a warp, not to be written again before another barrier.
template <class Value, class Combine>
__device__ __forceinline__ Value reduce_block(Value value, Value* parts, const Combine& combine,
                                              const Value& identity = {}) {
  value = reduce_lanes(value, kWarp, combine);
  if (threadIdx.x % kWarp == 0) parts[threadIdx.x / kWarp] = value;
  __syncthreads();
  return reduce_parts(parts, blockDim.x / kWarp, combine, identity);
}

// A block may write to another's shared memory only once that one has started. Each announces
// itself first thing, and waits for the others as late as it can.
__device__ __forceinline__ void announce_to_cluster() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive_relaxed();
#endif
}

__device__ __forceinline__ void await_cluster() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_wait();
#endif
}

// Of a value that is the same throughout each block. Each block writes it into every other's
// `parts` and reads only its own, so a block is free to exit afterwards.
template <class Value, class Combine>
__device__ __forceinline__ Value reduce_cluster(Value value, Value* parts, int rank, int blocks,
                                                const Combine& combine, const Value& identity) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x < blocks) {
    *static_cast<Value*>(__cluster_map_shared_rank(parts + rank, threadIdx.x)) = value;
  }
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
#endif
  return reduce_parts(parts, blocks, combine, identity);
}

}  // namespace stepfuse::cuda
