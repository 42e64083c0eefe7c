#include "api/entry.h"
#include "cuda/scratch.h"
#include "ops/optimizer/clip_factor/op.h"

namespace stepfuse {

stepfuse_clip_factor_args ClipFactor::defaults() {
  stepfuse_clip_factor_args args{};
  args.grad_scale.value = 1;
  return args;
}

ClipFactor ClipFactor::parse(const stepfuse_clip_factor_args& args, Arguments& check) {
  const Tensor sum_squares = check.input("sum_squares", args.sum_squares).required().f32();
  ClipFactor op;
  op.count = sum_squares.count();
  op.sum_squares = sum_squares.values();
  op.grad_scale = check.scalar("grad_scale", args.grad_scale);
  op.max_norm = real("max_norm", args.max_norm, 0);
  op.norm = check.output("norm", args.norm).f32().single().values();
  op.factor = check.output("factor", args.factor).f32().single().values();
  op.skip = check.output("skip", args.skip).of({DType::kI32}).single().values();
  op.step = check.output("step", args.step).index().single().values();
  return op;
}

WorkspaceSize ClipFactor::workspace(Backend backend) const {
  return cuda::sum_workspace(backend, count, 1);
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_clip_factor, ClipFactor)
