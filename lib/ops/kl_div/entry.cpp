#include <utility>

#include "core/entry.h"
#include "cuda/scratch.h"
#include "ops/kl_div/op.h"

namespace stepfuse {
namespace {

template <class Args>
void parse_shared(const Args& args, Arguments& check, const Tensor& x, const Tensor& target,
                  KlDiv& op) {
  op.x = x.rows();
  op.target = target.rows();
  op.rows = target.row_count();
  op.width = target.width();
  op.row_mask = check.input("row_mask", args.row_mask)
                    .of({DType::kU8, DType::kI32, DType::kI64})
                    .shaped(target.leading_shape())
                    .values();
  op.log_target = flag("log_target", args.log_target);

  integer("reduction", args.reduction, STEPFUSE_REDUCTION_MEAN, STEPFUSE_REDUCTION_BATCHMEAN);
  const bool by_element = args.reduction == STEPFUSE_REDUCTION_MEAN;
  if (!by_element && args.reduction != STEPFUSE_REDUCTION_BATCHMEAN) return;
  op.fixed_divisor = static_cast<double>(by_element ? target.count() : target.size(0));
  if (!op.row_mask || op.rows == 0) return;
  op.divisor_per_kept_row = std::exchange(op.fixed_divisor, 0) / static_cast<double>(op.rows);
}

// Some floats, then the partial sums of a total over the rows.
WorkspaceSize cuda_scratch(int64_t floats, int64_t rows, int terms) {
  Workspace counter;
  counter.take<float>(floats);
  cuda::take_sum_partials(counter, rows, terms);
  return WorkspaceSize::exactly(counter.used());
}

}  // namespace

KlDivForward KlDivForward::parse(const stepfuse_kl_div_forward_args& args, Arguments& check) {
  const Tensor x = check.input("x", args.x).required().floating();
  const Tensor target = check.input("target", args.target).required().like(x);
  KlDivForward op;
  parse_shared(args, check, x, target, op);
  if (args.reduction == STEPFUSE_REDUCTION_NONE) {
    op.element_loss = check.output("loss", args.loss, {x, target}).required().like(x).rows();
  } else {
    op.loss = check.output("loss", args.loss).required().f32().single().values();
  }
  return op;
}

WorkspaceSize KlDivForward::workspace(Backend backend) const {
  return backend == Backend::kCuda && loss ? cuda_scratch(rows, rows, 2) : WorkspaceSize{};
}

stepfuse_kl_div_backward_args KlDivBackward::defaults() {
  stepfuse_kl_div_backward_args args{};
  args.dloss.value = 1;
  return args;
}

KlDivBackward KlDivBackward::parse(const stepfuse_kl_div_backward_args& args, Arguments& check) {
  const Tensor target = check.input("target", args.target).required().floating();
  const Tensor x = check.input("x", args.x).like(target);
  const Tensor upstream = check.input("delement_loss", args.delement_loss).like(target);
  KlDivBackward op;
  parse_shared(args, check, x, target, op);
  if (args.reduction != STEPFUSE_REDUCTION_NONE)
    upstream.absent_because("it is for reduction NONE");
  op.dloss = check.scalar("dloss", args.dloss);
  op.delement_loss = upstream.rows();
  op.dx = check.output("dx", args.dx, {x, upstream}).like(target).rows();
  op.dtarget =
      check.output("dtarget", args.dtarget, {target, upstream}).needs(x).like(target).rows();
  if (!op.dtarget) op.x = {};
  return op;
}

WorkspaceSize KlDivBackward::workspace(Backend backend) const {
  const bool counts_rows = (dx || dtarget) && divisor_per_kept_row > 0;
  return backend == Backend::kCuda && counts_rows ? cuda_scratch(1, rows, 1) : WorkspaceSize{};
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_kl_div_forward, KlDivForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_kl_div_backward, KlDivBackward)
