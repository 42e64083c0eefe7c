#include "api/entry.h"
#include "ops/norm/rms.h"
#include "ops/quantize/arguments.h"
#include "ops/quantize/int8/steps.h"

namespace stepfuse {
namespace {

Int8Rows parse_output(const Tensor& q, const Tensor& scale, int64_t rows, int64_t width) {
  return {aligned_matrix(q.needs(scale).of({DType::kI8}).shaped({rows, padded_to_runs(width)})),
          scale.needs(q).f32().shaped({rows}).values()};
}

template <class Formula, class Args>
Int8Map<Formula> parse_outputs(const Args& args, Arguments& check,
                               const Int8Source<Formula>& source) {
  const Tensor q = check.output("q", args.q);
  const Tensor scale = check.output("scale", args.scale);
  const Tensor balance = check.output("balance", args.balance);
  const Tensor q_transposed = check.output("q_transposed", args.q_transposed);
  const Tensor scale_transposed = check.output("scale_transposed", args.scale_transposed);
  const Int8Rows rowwise = parse_output(q, scale, source.rows, source.width());
  return {{source, parse_output(q_transposed, scale_transposed, source.width(), source.rows),
           balance.f32().shaped({source.width()}).dense()},
          rowwise};
}

// With its first two inputs.
template <class Formula>
Int8Source<Formula> gated_source(const Tensor& gate_up) {
  const int64_t width = gated_width(gate_up);
  return {gate_up.size(0), width, {gate_up.rows(), gate_up.rows().from(0, width)}};
}

}  // namespace

Int8Quantize Int8Quantize::parse(const stepfuse_int8_quantize_args& args, Arguments& check) {
  const Tensor x = float_matrix(check.input("x", args.x));
  return {parse_outputs(args, check, Int8Source<Unchanged>{x.size(0), x.width(), {x.rows()}})};
}

stepfuse_int8_rms_norm_args Int8RmsNorm::defaults() {
  stepfuse_int8_rms_norm_args args{};
  args.eps = kDefaultRmsEps;
  return args;
}

Int8RmsNorm Int8RmsNorm::parse(const stepfuse_int8_rms_norm_args& args, Arguments& check) {
  const Tensor x = float_matrix(check.input("x", args.x));
  const RmsGain gain = RmsGain::parse(check.input("weight", args.weight).required(), x,
                                      args.weight_offset, args.rounding);
  const Values rstd = check.output("rstd", args.rstd).required().f32().shaped({x.size(0)}).values();
  const Rows in_every_row{gain.weight.data, gain.weight.dtype, /*stride=*/0};
  const Int8Source<Gain> source{.rows = x.size(0),
                                .part_width = x.width(),
                                .inputs = {x.rows(), in_every_row},
                                .formula = {gain.offset},
                                .row_factor = rstd,
                                .product_dtype = gain.llama_rounding ? x.dtype() : DType::kF32};
  return {parse_outputs(args, check, source),
          {x.size(0), x.width(), x.rows(), real("eps", args.eps, 0), rstd}};
}

Int8SwiGluForward Int8SwiGluForward::parse(const stepfuse_int8_swiglu_forward_args& args,
                                           Arguments& check) {
  const Tensor gate_up = float_matrix(check.input("gate_up", args.gate_up));
  return {parse_outputs(args, check, gated_source<SwiGluResult>(gate_up))};
}

Int8SwiGluBackward Int8SwiGluBackward::parse(const stepfuse_int8_swiglu_backward_args& args,
                                             Arguments& check) {
  const Tensor gate_up = float_matrix(check.input("gate_up", args.gate_up));
  auto source = gated_source<SwiGluGradients>(gate_up);
  const Tensor dy = check.input("dy", args.dy).required().of({gate_up.dtype()});
  source.inputs[2] = dy.shaped({source.rows, source.part_width}).rows();
  Int8SwiGluBackward op{parse_outputs(args, check, source)};
  const Tensor y = check.output("y_transposed", args.y_transposed);
  op.columns.last_result =
      parse_output(y, check.output("y_scale", args.y_scale), source.part_width, source.rows);
  return op;
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_int8_quantize, Int8Quantize)
STEPFUSE_DEFINE_OPERATOR(stepfuse_int8_rms_norm, Int8RmsNorm)
STEPFUSE_DEFINE_OPERATOR(stepfuse_int8_swiglu_forward, Int8SwiGluForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_int8_swiglu_backward, Int8SwiGluBackward)
