#include "api/entry.h"
#include "ops/quantize/int8_arguments.h"
#include "ops/quantize/int8_linear/op.h"

namespace stepfuse {
namespace {

// With no result yet. The sum runs along dimension `summed` of the weight.
template <class Args>
WeightProduct parse_weight_product(const Args& args, Arguments& check, int summed) {
  const Tensor q = int8_matrix(check.input("q", args.q));
  const Tensor weight = float_matrix(check.input("weight", args.weight));
  const int64_t depth = weight.size(summed);
  Int8Gemm gemm{.m = q.size(0), .n = weight.size(1 - summed), .k = padded_to_runs(depth)};
  gemm.a = parse_int8_rows(q, check.input("scale", args.scale), gemm.m, gemm.k);
  // Nothing in q shows whether it was balanced, or how wide it was before padding.
  const Tensor balance = check.input("balance", args.balance).f32().shaped({depth});
  if (flag("unbalanced", args.unbalanced)) {
    balance.absent_because("unbalanced is set");
  } else if (!balance) {
    invalid(Fault::kMissing, "balance",
            " is required: give the one that q was made with, or set unbalanced if there was none");
  }
  return {{weight.size(0), weight.width(), {weight.rows()}}, balance.dense(), gemm};
}

}  // namespace

Int8Matmul Int8Matmul::parse(const stepfuse_int8_matmul_args& args, Arguments& check) {
  const Tensor a = int8_matrix(check.input("a", args.a));
  const Tensor b = int8_matrix(check.input("b", args.b));
  Int8Gemm gemm{.m = a.size(0), .n = b.size(0), .k = a.width()};
  if (gemm.k % kOperandAlignment != 0) {
    unsupported(Fault::kShape, "a", " has shape ", a.shape(),
                ", expected a width that is a multiple of ", kOperandAlignment);
  }
  gemm.a = parse_int8_rows(a, check.input("a_scale", args.a_scale), gemm.m, gemm.k);
  gemm.b = parse_int8_rows(b, check.input("b_scale", args.b_scale), gemm.n, gemm.k);
  const Tensor bias = check.input("bias", args.bias);
  const Tensor addend = check.input("addend", args.addend);
  parse_result(gemm, check.output("out", args.out, {addend}).required(), addend, bias);
  return {gemm};
}

Int8LinearForward Int8LinearForward::parse(const stepfuse_int8_linear_forward_args& args,
                                           Arguments& check) {
  WeightProduct op = parse_weight_product(args, check, /*summed=*/1);
  const Tensor bias = check.input("bias", args.bias);
  const Tensor addend = check.input("addend", args.addend);
  parse_result(op.gemm, check.output("y", args.y, {addend}).required(), addend, bias);
  return {op};
}

Int8LinearBackward Int8LinearBackward::parse(const stepfuse_int8_linear_backward_args& args,
                                             Arguments& check) {
  WeightProduct op = parse_weight_product(args, check, /*summed=*/0);
  const Tensor q_transposed = check.input("q_transposed", args.q_transposed);
  const Tensor scale_transposed = check.input("scale_transposed", args.scale_transposed);
  const Tensor x_transposed = check.input("x_transposed", args.x_transposed);
  const Tensor x_scale = check.input("x_scale", args.x_scale);
  const Tensor dsum = check.input("dsum", args.dsum);
  parse_result(op.gemm, check.output("dx", args.dx, {dsum}), dsum);

  const bool accumulate = flag("accumulate", args.accumulate);
  const Tensor dweight = check.output("dweight", args.dweight);
  const Tensor norm = check.output("dweight_norm", args.dweight_norm).needs(dweight);
  if (!dweight) return {op, {}};
  dweight.needs(q_transposed).needs(scale_transposed).needs(x_transposed).needs(x_scale);
  Int8Gemm gemm{.m = op.weight.rows, .n = op.weight.part_width, .k = padded_to_runs(op.gemm.m)};
  gemm.a = parse_int8_rows(q_transposed, scale_transposed, gemm.m, gemm.k);
  gemm.b = parse_int8_rows(x_transposed, x_scale, gemm.n, gemm.k);
  parse_result(gemm, dweight, accumulate ? dweight : Tensor());
  // An F16 gradient could overflow and leave its norm finite.
  if (dweight.dtype() == DType::kF16) norm.absent_because("dweight is F16");
  gemm.norm = norm.f32().single().values();
  return {op, gemm};
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_int8_matmul, Int8Matmul)
STEPFUSE_DEFINE_OPERATOR(stepfuse_int8_linear_forward, Int8LinearForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_int8_linear_backward, Int8LinearBackward)
