#include "cuda/sum.cuh"
#include "ops/optimizer/clip_factor/op.h"

namespace stepfuse {

void run(CudaCall call, const ClipFactor& op) {
  cuda::sum<1>(
      call, op.count, cuda::take_sum_partials(call.workspace, op.count, 1),
      [op] __device__(int64_t i) { return std::array{op.sum_squares.at<float>(i)}; },
      [op] __device__(const std::array<double, 1>& total) { op.write(total[0]); });
}

}  // namespace stepfuse
