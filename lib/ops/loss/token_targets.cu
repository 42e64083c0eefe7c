#include <cub/block/block_scan.cuh>

#include "cuda/launch.cuh"
#include "ops/loss/token_targets.h"

namespace stepfuse {
namespace {

constexpr int kThreads = 1024;

// One block is enough: this touches a few bytes a token, beside GEMMs over each token's logits.
__global__ void __launch_bounds__(kThreads)
    pack_kernel(const __grid_constant__ TokenTargets targets) {
  cuda::await_earlier_kernels();
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  int packed = 0;
  for (int64_t first = 0; first < targets.tokens; first += kThreads) {
    const int64_t token = first + threadIdx.x;
    const bool kept = token < targets.tokens && targets.label_of_token(token).kept;
    int kept_before = 0;
    int kept_here = 0;
    Scan(scan_storage).ExclusiveSum(kept ? 1 : 0, kept_before, kept_here);
    const int row = packed + kept_before;
    if (token < targets.tokens) targets.row_of_token[token] = kept ? row : -1;
    if (kept && row < targets.rows) targets.token_of_row[row] = static_cast<int32_t>(token);
    packed += kept_here;
    __syncthreads();  // before scan_storage is used again
  }
  for (int64_t row = int64_t{packed} + threadIdx.x; row < targets.rows; row += kThreads) {
    targets.token_of_row[row] = -1;
  }
}

}  // namespace

void run(CudaCall call, const PackTokens& step) {
  cuda::launch(call, pack_kernel, {1, kThreads}, step.targets);
}

}  // namespace stepfuse
