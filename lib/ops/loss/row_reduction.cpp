#include "ops/loss/row_reduction.h"

#include <array>

#include "cpu/loops.h"
#include "cuda/scratch.h"

namespace stepfuse {

RowReduction RowReduction::parse(const Tensor& row_mask, const Tensor& x) {
  return {x.row_count(),
          row_mask.of({DType::kU8, DType::kI32, DType::kI64}).shaped(x.leading_shape()).values()};
}

void RowReduction::divide_by(int64_t divisor) {
  const bool counts_rows = mask && rows > 0;
  fixed_divisor = counts_rows ? 0 : static_cast<double>(divisor);
  divisor_per_kept_row = counts_rows ? static_cast<double>(divisor) / static_cast<double>(rows) : 0;
}

double RowReduction::count_kept_rows() const {
  return cpu::sum<1>(rows, [&](int64_t row) { return std::array{keeps(row) ? 1 : 0}; })[0];
}

InvertDivisor::InvertDivisor(const RowReduction& of, Workspace& workspace, Backend backend)
    : reduction(of) {
  if (backend != Backend::kCuda || reduction.divisor_per_kept_row == 0) return;
  counted = workspace.take<float>(1);
  partials = cuda::take_sum_partials(workspace, reduction.rows, 1);
}

TotalLoss::TotalLoss(const RowReduction& of, const Values& wanted_row_loss,
                     const Values& wanted_loss, Workspace& workspace, Backend backend)
    : reduction(of), row_loss(wanted_row_loss), loss(wanted_loss) {
  if (!loss) return;
  if (!row_loss) row_loss = {workspace.take<float>(reduction.rows), DType::kF32};
  if (backend == Backend::kCuda) partials = cuda::take_sum_partials(workspace, reduction.rows, 2);
}

InverseDivisor run(CpuCall /*call*/, const InvertDivisor& step) {
  return {static_cast<float>(step.reduction.inverse_divisor(step.reduction.count_kept_rows()))};
}

void run(CpuCall /*call*/, const TotalLoss& step) {
  if (!step.loss) return;
  const RowReduction& reduction = step.reduction;
  const auto [sum] =
      cpu::sum<1>(reduction.rows, [&](int64_t row) { return std::array{step.row_loss.get(row)}; });
  step.loss.set(0,
                static_cast<float>(sum * reduction.inverse_divisor(reduction.count_kept_rows())));
}

}  // namespace stepfuse
