#include "api/entry.h"
#include "ops/attention/sparsemax/op.h"

namespace stepfuse {

SparsemaxForward SparsemaxForward::parse(const stepfuse_sparsemax_forward_args& args,
                                         Arguments& check) {
  const Tensor x = check.input("x", args.x).required().floating();
  SparsemaxForward op;
  op.x = x.rows();
  op.y = check.output("y", args.y, {x}).required().like(x).rows();
  op.parse_shape(x, args.causal);
  return op;
}

SparsemaxBackward SparsemaxBackward::parse(const stepfuse_sparsemax_backward_args& args,
                                           Arguments& check) {
  const Tensor y = check.input("y", args.y).required().floating().ranked(1);
  const Tensor dy = check.input("dy", args.dy).required().like(y);
  return {y.row_count(), y.width(), dy.rows(), y.rows(),
          check.output("dx", args.dx, {dy, y}).like(y).rows()};
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_sparsemax_forward, SparsemaxForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_sparsemax_backward, SparsemaxBackward)
