// A few sums over many items, in double and in a fixed order.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/cluster.cuh"
#include "cuda/reduce.cuh"
#include "cuda/scratch.h"

namespace stepfuse::cuda {

inline constexpr int kSumThreads = 512;
inline constexpr int kMaxSumCluster = 8;

// From each block's sums to the cluster's, two terms at a time.
template <size_t kTerms>
__device__ __forceinline__ void sum_cluster(std::array<double, kTerms>& sums,
                                            ClusterExchange& exchange) {
  using Pair = std::array<double, 2>;
  unrolled<ceil_div(kTerms, 2)>([&](int round) {
    double& first = sums[2 * round];
    double& second = sums[min(2 * round + 1, int{kTerms} - 1)];
    __syncthreads();
    const Packet* const all =
        exchange.share(bit_cast<Packet>(Pair{first, second}), blockIdx.x, gridDim.x, round);
    Pair total{};
    for (unsigned block = 0; block < gridDim.x; ++block)
      total = Add{}(total, bit_cast<Pair>(all[block]));
    first = total[0];
    second = total[1];
  });
}

// Leaves each block's sums in `partials`. Without them, the grid is one block or one cluster, and
// it finishes.
template <size_t kTerms, class Terms, class Finish>
__global__ void __launch_bounds__(kSumThreads)
    sum_kernel(int64_t count, const __grid_constant__ Terms terms,
               const __grid_constant__ Finish finish, std::array<double, kTerms>* partials) {
  __shared__ ClusterExchange exchange;
  const bool is_cluster = partials == nullptr && gridDim.x > 1;
  if (is_cluster) exchange.open();
  await_earlier_kernels();
  admit_next_kernel();
  using Sums = std::array<double, kTerms>;
  __shared__ Sums parts[kSumThreads / kWarp];
  Sums sums{};
  const int64_t step = int64_t{gridDim.x} * kSumThreads;
#pragma unroll 4
  for (int64_t i = int64_t{blockIdx.x} * kSumThreads + threadIdx.x; i < count; i += step) {
    const auto values = terms(i);
    unrolled<kTerms>([&](int term) { sums[term] += values[term]; });
  }
  sums = sum_block(sums, parts);
  if (is_cluster) sum_cluster(sums, exchange);
  if (threadIdx.x != 0) return;
  if (partials != nullptr) {
    partials[blockIdx.x] = sums;
  } else if (blockIdx.x == 0) {
    finish(sums);
  }
}

template <size_t kTerms>
struct PartialSums {
  const std::array<double, kTerms>* partials;
  __device__ std::array<double, kTerms> operator()(int64_t i) const { return partials[i]; }
};

// Calls finish(sums) on one thread, with the sums over i in [0, count) of the array terms(i).
// `partials` comes from take_sum_partials.
template <size_t kTerms, class Terms, class Finish>
void sum(const CudaCall& call, int64_t count, double* partials, const Terms& terms,
         const Finish& finish) {
  const auto kernel = sum_kernel<kTerms, Terms, Finish>;
  const int64_t wanted_blocks = count > kSingleBlockItems ? ceil_div(count, kSumThreads) : 1;
  const int64_t widest_cluster = std::min(call.device.limits().max_cluster_blocks, kMaxSumCluster);
  LaunchShape shape{1, kSumThreads};
  if (count <= widest_cluster * kSingleBlockItems) {
    shape.grid.x = shape.cluster_blocks = std::min(wanted_blocks, widest_cluster);
    return launch(call, kernel, shape, count, terms, finish, nullptr);
  }
  auto* const sums = reinterpret_cast<std::array<double, kTerms>*>(partials);
  shape.grid.x = std::min({wanted_blocks, resident_count(call, kernel, shape), kMaxSumBlocks});
  launch(call, kernel, shape, count, terms, finish, sums);
  launch(call, sum_kernel<kTerms, PartialSums<kTerms>, Finish>, {1, kSumThreads},
         int64_t{shape.grid.x}, PartialSums<kTerms>{sums}, finish, nullptr);
}

template <class Sums, class Terms, class Finish>
__global__ void __launch_bounds__(kSumThreads)
    sum_each_kernel(int64_t count, const __grid_constant__ Terms terms,
                    const __grid_constant__ Finish finish) {
  admit_next_kernel();
  await_earlier_kernels();
  __shared__ Sums parts[kSumThreads / kWarp];
  Sums sums{};
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x)
    sums = Add{}(sums, terms(blockIdx.x, i));
  sums = sum_block(sums, parts);
  if (threadIdx.x == 0) finish(blockIdx.x, sums);
}

template <class Sums, class Terms, class Finish>
struct SerialSum {
  int64_t count;
  Terms terms;
  Finish finish;

  __device__ void operator()(int64_t item) const {
    Sums sums{};
    for (int64_t i = 0; i < count; ++i) sums = Add{}(sums, terms(item, i));
    finish(item, sums);
  }
};

// For each of fewer than 2^31 items, calls finish(item, sums) with the sums over i in [0, count) of
// terms(item, i). An item gets a thread if it has few terms, and otherwise a block.
template <class Sums, class Terms, class Finish>
void sum_each(const CudaCall& call, int64_t items, int64_t count, const Terms& terms,
              const Finish& finish) {
  constexpr int64_t kSerialTerms = 16;
  if (count <= kSerialTerms || items == 0) {
    return for_each_index(call, items, SerialSum<Sums, Terms, Finish>{count, terms, finish});
  }
  const auto threads = std::min<int64_t>(round_up(ceil_div(count, 4), kWarp), kSumThreads);
  launch(call, sum_each_kernel<Sums, Terms, Finish>,
         {static_cast<unsigned>(items), static_cast<unsigned>(threads)}, count, terms, finish);
}

}  // namespace stepfuse::cuda
