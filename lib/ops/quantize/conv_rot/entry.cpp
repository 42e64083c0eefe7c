#include "api/entry.h"
#include "ops/quantize/conv_rot/op.h"

namespace stepfuse {
namespace {

ConvRot parse_tensors(const Tensor& input, const Tensor& x, const Tensor& q, const Tensor& scale) {
  if (input.required().ranked(1).width() % kRotatedRun != 0) {
    invalid(Fault::kShape, input.name(), " has shape ", input.shape(),
            ", expected a width that is a multiple of ", kRotatedRun);
  }
  return {input.row_count(), input.width(), x.required().floating().shaped(input.shape()).rows(),
          q.required().of({DType::kI8}).shaped(input.shape()).rows(),
          scale.required().f32().shaped(input.leading_shape()).values()};
}

}  // namespace

ConvRotQuantize ConvRotQuantize::parse(const stepfuse_conv_rot_quantize_args& args,
                                       Arguments& check) {
  const Tensor x = check.input("x", args.x);
  const Tensor q = check.output("q", args.q);
  return {parse_tensors(x, x, q, check.output("scale", args.scale))};
}

ConvRotDequantize ConvRotDequantize::parse(const stepfuse_conv_rot_dequantize_args& args,
                                           Arguments& check) {
  const Tensor q = check.input("q", args.q);
  const Tensor scale = check.input("scale", args.scale);
  return {parse_tensors(q, check.output("x", args.x), q, scale)};
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_conv_rot_quantize, ConvRotQuantize)
STEPFUSE_DEFINE_OPERATOR(stepfuse_conv_rot_dequantize, ConvRotDequantize)
