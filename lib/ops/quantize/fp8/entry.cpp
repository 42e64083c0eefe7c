#include "api/entry.h"
#include "ops/quantize/arguments.h"
#include "ops/quantize/fp8/op.h"

namespace stepfuse {
namespace {

constexpr int64_t kMultiple = 16;

Values one_float(const Tensor& tensor) { return tensor.required().f32().single().values(); }

Values optional_float(const Tensor& tensor) { return tensor.f32().single().values(); }

// The result, [rows, width], whose scale the call chooses.
template <class Args>
Fp8Result parse_result(const Args& args, Arguments& check, const Tensor& delayed_scale,
                       int64_t rows, int64_t width) {
  const Tensor q = check.output("q", args.q).fp8();
  const Tensor transposed = check.output("q_transposed", args.q_transposed).fp8();
  const DType dtype = (q || !transposed ? q : transposed).required().dtype();
  return {dtype, q.shaped({rows, width}).rows(),
          transposed.of({dtype}).shaped({width, rows}).rows(),
          one_float(check.output("scale", args.scale, {delayed_scale}))};
}

// Sets the sizes and the first two inputs.
template <class Formula>
Tensor parse_gate_up(const stepfuse_tensor& view, Arguments& check, Fp8Map<Formula>& op) {
  const Tensor gate_up = float_matrix(check.input("gate_up", view));
  op.rows = gate_up.size(0);
  op.width = gated_width(gate_up);
  op.inputs[0] = gate_up.rows();
  op.inputs[1] = op.inputs[0].from(0, op.width);
  return gate_up;
}

}  // namespace

AbsMax AbsMax::parse(const stepfuse_abs_max_args& args, Arguments& check) {
  const Tensor x = check.input("x", args.x).required().floating().ranked(1);
  return {x.row_count(), x.width(), x.rows(), one_float(check.output("amax", args.amax))};
}

Fp8Quantize Fp8Quantize::parse(const stepfuse_fp8_quantize_args& args, Arguments& check) {
  const Tensor x = float_matrix(check.input("x", args.x));
  const Tensor amax = check.input("amax", args.amax);
  const Tensor delayed_scale = check.input("guess", args.guess);
  if (amax) delayed_scale.absent_because("amax is");
  Fp8Quantize op;
  op.rows = x.size(0);
  op.width = x.width();
  op.inputs = {x.rows()};
  op.amax = optional_float(amax);
  op.delayed_scale = optional_float(delayed_scale);
  op.results = {parse_result(args, check, delayed_scale, op.rows, op.width)};
  return op;
}

Fp8SwiGluForward Fp8SwiGluForward::parse(const stepfuse_fp8_swiglu_forward_args& args,
                                         Arguments& check) {
  Fp8SwiGluForward op;
  parse_gate_up(args.gate_up, check, op);
  const Tensor delayed_scale = check.input("guess", args.guess);
  op.delayed_scale = optional_float(delayed_scale);
  op.results = {parse_result(args, check, delayed_scale, op.rows, op.width)};
  return op;
}

Fp8SwiGluBackward Fp8SwiGluBackward::parse(const stepfuse_fp8_swiglu_backward_args& args,
                                           Arguments& check) {
  Fp8SwiGluBackward op;
  const Tensor gate_up = parse_gate_up(args.gate_up, check, op);
  const Tensor dy = check.input("dy", args.dy).required();
  op.inputs[2] = dy.of({gate_up.dtype()}).shaped({op.rows, op.width}).rows();
  const Tensor delayed_scale = check.input("guess", args.guess);
  const Tensor y_scale = check.input("y_scale", args.y_scale);
  op.delayed_scale = optional_float(delayed_scale);

  const Fp8Result dgate = parse_result(args, check, delayed_scale, op.rows, 2 * op.width);
  const Fp8Result dup{dgate.dtype, dgate.q.from(0, op.width), dgate.q_transposed.from(op.width),
                      dgate.scale};
  const Tensor y = check.output("y_transposed", args.y_transposed).fp8().needs(y_scale);
  op.results = {
      dgate, dup, {y.dtype(), {}, y.shaped({op.width, op.rows}).rows(), optional_float(y_scale)}};
  return op;
}

ScaledMatmul ScaledMatmul::parse(const stepfuse_scaled_matmul_args& args, Arguments& check) {
  const Tensor a = check.input("a", args.a).required().fp8().ranked(2, 2);
  const Tensor b = check.input("b", args.b).required().fp8().ranked(2, 2);
  Gemm gemm{.m = a.size(0), .n = b.size(0), .k = a.width()};
  b.shaped({gemm.n, gemm.k});
  if (gemm.k == 0 || gemm.k % kMultiple != 0 || gemm.n % kMultiple != 0) {
    unsupported(Fault::kShape, "b", " has shape ", b.shape(), ", expected multiples of ", kMultiple,
                " and at least one column");
  }
  if (a.dtype() == DType::kE5M2 && b.dtype() == DType::kE5M2) {
    unsupported(Fault::kDtype, "b", " has dtype E5M2, as a has, expected E4M3 in one of them");
  }
  gemm.a = {aligned_matrix(a)};
  gemm.b = {aligned_matrix(b), /*transposed=*/true};
  gemm.a_scale = one_float(check.input("a_scale", args.a_scale));
  gemm.b_scale = one_float(check.input("b_scale", args.b_scale));
  const Tensor addend = check.input("addend", args.addend);
  const Tensor out = check.output("out", args.out, {addend}).required().floating();
  gemm.out = {aligned_matrix(out.shaped({gemm.m, gemm.n}))};
  gemm.addend = {aligned_matrix(addend.like(out))};
  gemm.fast_accumulation = flag("fast_sums", args.fast_sums);
  return {gemm};
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_abs_max, AbsMax)
STEPFUSE_DEFINE_OPERATOR(stepfuse_fp8_quantize, Fp8Quantize)
STEPFUSE_DEFINE_OPERATOR(stepfuse_fp8_swiglu_forward, Fp8SwiGluForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_fp8_swiglu_backward, Fp8SwiGluBackward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_scaled_matmul, ScaledMatmul)
