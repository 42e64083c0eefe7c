#include "cuda/sum.cuh"
#include "ops/loss/row_reduction.h"

namespace stepfuse {

InverseDivisor run(CudaCall call, const InvertDivisor& step) {
  if (step.counted == nullptr) return {static_cast<float>(step.reduction.inverse_divisor(0))};
  cuda::sum<1>(
      call, step.reduction.rows, step.partials,
      [step] __device__(int64_t row) {
        return std::array{step.reduction.keeps(row) ? 1.0F : 0.0F};
      },
      [step] __device__(const std::array<double, 1>& kept) {
        *step.counted = static_cast<float>(step.reduction.inverse_divisor(kept[0]));
      });
  return {0, step.counted};
}

void run(CudaCall call, const TotalLoss& step) {
  if (!step.loss) return;
  cuda::sum<2>(
      call, step.reduction.rows, step.partials,
      [step] __device__(int64_t row) {
        return std::array{step.row_loss.at<float>(row), step.reduction.keeps(row) ? 1.0F : 0.0F};
      },
      [step] __device__(const std::array<double, 2>& totals) {
        step.loss.set(0, static_cast<float>(totals[0] * step.reduction.inverse_divisor(totals[1])));
      });
}

}  // namespace stepfuse
