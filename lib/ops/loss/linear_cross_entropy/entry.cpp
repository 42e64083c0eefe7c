#include <algorithm>

#include "api/entry.h"
#include "ops/loss/linear_cross_entropy/op.h"
#include "ops/loss/linear_cross_entropy/steps.h"
#include "ops/loss/token_loss_arguments.h"

namespace stepfuse {

template <class ArgsStruct>
ArgsStruct LinearCrossEntropyCall<ArgsStruct>::defaults() {
  auto args = token_loss_defaults<ArgsStruct>();
  args.max_kept_tokens = -1;
  return args;
}

template <class ArgsStruct>
LinearCrossEntropyCall<ArgsStruct> LinearCrossEntropyCall<ArgsStruct>::parse(const ArgsStruct& args,
                                                                             Arguments& check) {
  const Tensor x = check.input("x", args.x);
  const Tensor weight = check.input("weight", args.weight);
  const Tensor dx = check.output("dx", args.dx);
  const Tensor dweight = check.output("dweight", args.dweight);
  LinearCrossEntropyCall op;
  op.head = LinearHead::parse(x, weight, dx, dweight, args.accumulate);
  if constexpr (requires { args.int8_dweight; })
    op.head.int8_dweight = flag("int8_dweight", args.int8_dweight) && dweight;
  const Tensor bias = check.input("bias", args.bias).parameter_of(x).shaped({op.head.vocab});
  op.loss = parse_token_loss(args, check, x, weight, op.head.vocab);
  op.loss.bias = bias.dense();
  if (integer("max_kept_tokens", args.max_kept_tokens, -1) >= 0) {
    op.loss.rows = std::min(args.max_kept_tokens, op.loss.tokens);
  }
  op.dbias = parameter_gradient(check.output("dbias", args.dbias), bias, x, args.accumulate).values;
  return op;
}

LinearCrossEntropy::Operands LinearCrossEntropy::take_operands(Workspace& workspace,
                                                               Backend backend) const {
  const DType dtype = head.x.dtype;
  Operands operands{loss, head, {}, {}};
  operands.loss.take_scratch(workspace, backend);
  if (packs_tokens()) {
    operands.loss.row_of_token = workspace.take<int32_t>(loss.tokens);
    operands.loss.token_of_row = workspace.take<int32_t>(loss.rows);
    operands.head.x = take_rows(workspace, dtype, loss.rows, head.hidden);
    if (head.dx) operands.head.dx = take_rows(workspace, dtype, loss.rows, head.hidden);
  }
  operands.head.take_scratch(workspace);
  if (dbias) {
    operands.dbias = take_rows(workspace, DType::kF32, 1, loss.vocab);
    operands.ones = take_rows(workspace, dtype, 1, loss.rows);
  }
  return operands;
}

ChunkProblem LinearCrossEntropy::chunk_problem(Backend backend) const {
  return head.chunk_problem(backend, loss.rows, loss.measures() && wants_gradient() ? 2 : 1);
}

WorkspaceSize LinearCrossEntropy::workspace(Backend backend) const {
  if (!has_work()) return {};
  Workspace counter;
  take_operands(counter, backend);
  const WorkspaceSize chunks = chunk_workspace(chunk_problem(backend));
  return {counter.used() + chunks.least, counter.used() + chunks.preferred};
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_linear_cross_entropy_forward, LinearCrossEntropyForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_linear_cross_entropy_backward, LinearCrossEntropyBackward)
