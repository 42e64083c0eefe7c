// A few sums over many items, in double and in a fixed order.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/reduce.cuh"
#include "cuda/scratch.h"

namespace stepfuse::cuda {

inline constexpr int kSumThreads = 512;

// A grid of one block finishes; a larger one leaves a partial sum for each block.
template <size_t kTerms, class Terms, class Finish>
__global__ void __launch_bounds__(kSumThreads)
    sum_kernel(int64_t count, const __grid_constant__ Terms terms,
               const __grid_constant__ Finish finish, std::array<double, kTerms>* partials) {
  using Sums = std::array<double, kTerms>;
  __shared__ Sums parts[kSumThreads / kWarp];
  Sums sums{};
  const int64_t step = int64_t{gridDim.x} * kSumThreads;
#pragma unroll 4
  for (int64_t i = int64_t{blockIdx.x} * kSumThreads + threadIdx.x; i < count; i += step) {
    const auto values = terms(i);
    unrolled<kTerms>([&](int term) { sums[term] += values[term]; });
  }
  sums = reduce_block(sums, parts, Add{});
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) {
    finish(sums);
  } else {
    partials[blockIdx.x] = sums;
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
  auto* const sums = reinterpret_cast<std::array<double, kTerms>*>(partials);
  const auto kernel = sum_kernel<kTerms, Terms, Finish>;
  LaunchShape shape{1, kSumThreads};
  if (count > kSingleBlockItems) {
    shape.grid.x = std::min(
        {ceil_div(count, kSumThreads), resident_count(call, kernel, shape), kMaxSumBlocks});
  }
  launch(call, kernel, shape, count, terms, finish, sums);
  if (shape.grid.x == 1) return;
  launch(call, sum_kernel<kTerms, PartialSums<kTerms>, Finish>, {1, kSumThreads},
         int64_t{shape.grid.x}, PartialSums<kTerms>{sums}, finish, sums);
}

}  // namespace stepfuse::cuda
