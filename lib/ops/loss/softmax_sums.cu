#include "cuda/reduce.cuh"
#include "ops/loss/softmax_sums.h"

namespace stepfuse {
namespace {

using cuda::kWarp;

constexpr int kWarps = 8;
constexpr int kLoadsInFlight = 8;

// A warp for each token. Nearly all have nothing to add.
__global__ void __launch_bounds__(kWarps* kWarp)
    softmax_sums_kernel(const __grid_constant__ SoftmaxSums step) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp;
  if (token >= step.tokens) return;
  const int lane = threadIdx.x % kWarp;
  const float saved = step.lse.at<float>(token);
  double sum = 1;
  if (is_coarse(saved, step.logits.dtype)) {
    sum = 0;
#pragma unroll kLoadsInFlight
    for (int64_t j = lane; j < step.vocab; j += kWarp) sum += step.term(token, j, saved);
    sum = cuda::reduce_lanes(sum, kWarp, cuda::Add{});
  }
  if (lane == 0) step.sums[token] = static_cast<float>(sum);
}

}  // namespace

void run(CudaCall call, const SoftmaxSums& step) {
  if (step.tokens == 0) return;
  const auto blocks = static_cast<unsigned>(ceil_div(step.tokens, kWarps));
  cuda::launch(call, softmax_sums_kernel, {blocks, kWarps * kWarp}, step);
}

}  // namespace stepfuse
