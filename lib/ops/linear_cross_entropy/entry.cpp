#include <algorithm>

#include "core/entry.h"
#include "ops/common/token_loss_arguments.h"
#include "ops/linear_cross_entropy/op.h"
#include "ops/linear_cross_entropy/steps.h"

namespace stepfuse {
namespace {

Rows gemm_rows(const Tensor& tensor) {
  const Rows rows = tensor.rows();
  if (!tensor) return rows;
  if (rows.stride < tensor.width()) {
    unsupported(tensor.name(), " has row stride ", rows.stride, ", expected at least its width, ",
                tensor.width());
  }

  return rows;
}

}  // namespace

template <class ArgsStruct>
ArgsStruct LinearCrossEntropyCall<ArgsStruct>::defaults() {
  auto args = token_loss_defaults<ArgsStruct>();
  args.max_kept_tokens = -1;
  return args;
}

template <class ArgsStruct>
LinearCrossEntropyCall<ArgsStruct> LinearCrossEntropyCall<ArgsStruct>::parse(const ArgsStruct& args,
                                                                             Arguments& check) {
  const Tensor x = check.input("x", args.x).required().floating().ranked(1);
  if (x.width() == 0) invalid("x has shape ", x.shape(), ", expected a hidden size of at least 1");
  const Tensor weight = check.input("weight", args.weight).required().parameter_of(x).ranked(2, 2);
  const int64_t vocab = weight.size(0);
  const Tensor bias = check.input("bias", args.bias).parameter_of(x).shaped({vocab});

  LinearCrossEntropyCall op;
  op.hidden = x.width();
  op.x = gemm_rows(x);
  op.weight = gemm_rows(weight.shaped({vocab, op.hidden}));
  op.loss = parse_token_loss(args, check, x, weight, vocab);
  op.loss.bias = bias.dense();
  if (integer("max_kept_tokens", args.max_kept_tokens, -1) >= 0) {
    op.loss.rows = std::min(args.max_kept_tokens, op.loss.tokens);
  }
  op.dx = gemm_rows(check.output("dx", args.dx).like(x));
  op.dweight =
      gemm_rows(check.output("dweight", args.dweight).parameter_of(x).shaped(weight.shape()));
  const ParameterGradient dbias =
      parameter_gradient(check.output("dbias", args.dbias), bias, x, args.accumulate);
  op.dbias = dbias.values;
  op.accumulate = dbias.accumulate;
  return op;
}

LinearCrossEntropy::Operands LinearCrossEntropy::take_operands(Workspace& workspace,
                                                               Backend backend) const {
  const auto take_rows = [&](DType dtype, int64_t rows, int64_t width) {
    const int64_t stride = round_up(width, 8);
    return Rows{workspace.take<char>(rows * stride * size_of(dtype)), dtype, stride};
  };
  Operands operands{loss, x, weight, dx, {}, {}};
  operands.loss.take_scratch(workspace, backend);
  if (packs_tokens()) {
    operands.loss.row_of_token = workspace.take<int32_t>(loss.tokens);
    operands.loss.token_of_row = workspace.take<int32_t>(loss.rows);
    operands.x = take_rows(x.dtype, loss.rows, hidden);
    if (dx) operands.dx = take_rows(x.dtype, loss.rows, hidden);
  }
  if (weight.dtype != x.dtype) operands.weight = take_rows(x.dtype, loss.vocab, hidden);
  if (dbias) {
    operands.dbias = take_rows(DType::kF32, 1, loss.vocab);
    operands.ones = take_rows(x.dtype, 1, loss.rows);
  }
  return operands;
}

ChunkProblem LinearCrossEntropy::chunk_problem(Backend backend) const {
  return {.backend = backend,
          .rows = loss.rows,
          .vocab = loss.vocab,
          .hidden = hidden,
          .logits = x.dtype,
          .measures = loss.measures(),
          .wants_gradient = wants_gradient(),
          .dx = dx.dtype,
          .dweight = dweight.dtype};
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
