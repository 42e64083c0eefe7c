#include "api/entry.h"
#include "ops/attention/softmax/op.h"

namespace stepfuse {
namespace {

template <class Args>
Args with_unit_scale() {
  Args args{};
  args.scale = 1;
  return args;
}

template <class Args>
void parse_options(const Args& args, const Tensor& input, Softmax& op) {
  op.parse_shape(input, args.causal);
  op.scale = real("scale", args.scale);
  op.log = flag("log", args.log);
}

}  // namespace

stepfuse_softmax_forward_args SoftmaxForward::defaults() {
  return with_unit_scale<stepfuse_softmax_forward_args>();
}

SoftmaxForward SoftmaxForward::parse(const stepfuse_softmax_forward_args& args, Arguments& check) {
  const Tensor x = check.input("x", args.x).required().floating();
  SoftmaxForward op;
  op.x = x.rows();
  op.y = check.output("y", args.y, {x}).required().like(x).rows();
  parse_options(args, x, op);
  return op;
}

stepfuse_softmax_backward_args SoftmaxBackward::defaults() {
  return with_unit_scale<stepfuse_softmax_backward_args>();
}

SoftmaxBackward SoftmaxBackward::parse(const stepfuse_softmax_backward_args& args,
                                       Arguments& check) {
  const Tensor y = check.input("y", args.y).required().floating();
  const Tensor dy = check.input("dy", args.dy).required().like(y);
  SoftmaxBackward op;
  op.y = y.rows();
  op.dy = dy.rows();
  op.dx = check.output("dx", args.dx, {dy, y}).like(y).rows();
  parse_options(args, y, op);
  return op;
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_softmax_forward, SoftmaxForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_softmax_backward, SoftmaxBackward)
