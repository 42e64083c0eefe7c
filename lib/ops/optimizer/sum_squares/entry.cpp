#include "api/entry.h"
#include "cuda/scratch.h"
#include "ops/optimizer/sum_squares/op.h"

namespace stepfuse {

SumSquares SumSquares::parse(const stepfuse_sum_squares_args& args, Arguments& check) {
  const Tensor x = check.input("x", args.x).required().floating();
  return {x.count(), x.dense(), check.output("out", args.out).required().f32().single().values(),
          flag("accumulate", args.accumulate)};
}

WorkspaceSize SumSquares::workspace(Backend backend) const {
  return cuda::sum_workspace(backend, count, 1);
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_sum_squares, SumSquares)
