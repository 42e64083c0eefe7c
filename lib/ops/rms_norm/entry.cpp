#include "core/entry.h"
#include "cuda/scratch.h"
#include "ops/rms_norm/op.h"

namespace stepfuse {

stepfuse_rms_norm_forward_args RmsNormForward::defaults() {
  stepfuse_rms_norm_forward_args args{};
  args.eps = kDefaultRmsEps;
  return args;
}

RmsNormForward RmsNormForward::parse(const stepfuse_rms_norm_forward_args& args, Arguments& check) {
  const Tensor x = check.input("x", args.x).required().floating().ranked(1);
  const Tensor residual = check.input("residual", args.residual).like(x);
  RmsNormForward op;
  op.rows = x.row_count();
  op.width = x.width();
  op.x = x.rows();
  op.residual = residual.rows();
  op.gain =
      RmsGain::parse(check.input("weight", args.weight), x, args.weight_offset, args.rounding);
  op.eps = real("eps", args.eps, 0);
  op.y = check.output("y", args.y, {x}).required().like(x).rows();
  op.sum = check.output("sum", args.sum, {x, residual}).needs(residual).like(x).rows();
  op.rstd = check.output("rstd", args.rstd).f32().shaped(x.leading_shape()).values();
  return op;
}

RmsNormBackward RmsNormBackward::parse(const stepfuse_rms_norm_backward_args& args,
                                       Arguments& check) {
  const Tensor x = check.input("x", args.x).required().floating().ranked(1);
  const Tensor dy = check.input("dy", args.dy).required().like(x);
  const Tensor dsum = check.input("dsum", args.dsum).like(x);
  const Tensor weight = check.input("weight", args.weight);
  RmsNormBackward op;
  op.rows = x.row_count();
  op.width = x.width();
  op.dy = dy.rows();
  op.x = x.rows();
  op.dsum = dsum.rows();
  op.gain = RmsGain::parse(weight, x, args.weight_offset, args.rounding);
  op.rstd = check.input("rstd", args.rstd).required().f32().shaped(x.leading_shape()).values();
  op.dx = check.output("dx", args.dx, {dy, dsum}).like(x).rows();
  op.dweight =
      parameter_gradient(check.output("dweight", args.dweight), weight, x, args.accumulate);
  return op;
}

WorkspaceSize RmsNormBackward::workspace(Backend backend) const {
  if (backend == Backend::kCpu || !dweight) return {};
  return cuda::column_sum_workspace(rows, width);
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_rms_norm_forward, RmsNormForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_rms_norm_backward, RmsNormBackward)
