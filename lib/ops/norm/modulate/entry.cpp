#include "api/entry.h"
#include "ops/norm/modulate/op.h"

namespace stepfuse {
namespace {

Modulate forward(const Tensor& x, const Modulation& modulation, const Tensor& y) {
  return {x.row_count(), x.width(), x.rows(), {}, modulation, y.required().like(x).rows()};
}

NormBackward backward(const Tensor& dy, const Tensor& x, const Tensor& dx) {
  NormBackward op = NormBackward::of(dy.rows(), dy.row_count(), dy.width());
  op.x = x.like(dy).rows();
  op.dx = dx.like(dy).rows();
  return op;
}

}  // namespace

ModulateForward ModulateForward::parse(const stepfuse_modulate_forward_args& args,
                                       Arguments& check) {
  const Tensor x = check.input("x", args.x).required().floating().ranked(1);
  const Tensor scale = check.input("scale", args.scale);
  const Modulation modulation = Modulation::parse(x, scale, check.input("shift", args.shift));
  return {forward(x, modulation, check.output("y", args.y, {x}))};
}

ModulateBackward ModulateBackward::parse(const stepfuse_modulate_backward_args& args,
                                         Arguments& check) {
  const Tensor dy = check.input("dy", args.dy).required().floating().ranked(1);
  const Tensor x = check.input("x", args.x);
  const Tensor scale = check.input("scale", args.scale);
  NormBackward op = backward(dy, x, check.output("dx", args.dx, {dy}));
  const Tensor dscale = check.output("dscale", args.dscale).needs(scale).needs(x);
  const Tensor dshift = check.output("dshift", args.dshift);
  op.modulation = Modulation::parse(dy, scale, {}, {dscale, dshift});
  op.dscale = dscale.rows();
  op.dshift = dshift.rows();
  return {op};
}

GatedResidualForward GatedResidualForward::parse(const stepfuse_gated_residual_forward_args& args,
                                                 Arguments& check) {
  const Tensor value = check.input("value", args.value).required().floating().ranked(1);
  const Tensor residual = check.input("residual", args.residual).required().like(value);
  const Modulation gate = Modulation::parse(value, check.input("gate", args.gate).required(), {});
  Modulate op = forward(value, gate, check.output("y", args.y, {residual, value}));
  op.modulation.scale_offset = 0;
  op.residual = residual.rows();
  return {op};
}

GatedResidualBackward GatedResidualBackward::parse(
    const stepfuse_gated_residual_backward_args& args, Arguments& check) {
  const Tensor dy = check.input("dy", args.dy).required().floating().ranked(1);
  const Tensor gate = check.input("gate", args.gate).required();
  const Tensor value = check.input("value", args.value);
  NormBackward op = backward(dy, value, check.output("dvalue", args.dvalue, {dy}));
  const Tensor dgate = check.output("dgate", args.dgate).needs(value);
  op.modulation = Modulation::parse(dy, gate, {}, {dgate});
  op.modulation.scale_offset = 0;
  op.dscale = dgate.rows();
  return {op};
}

FoldForward FoldForward::parse(const stepfuse_flash_norm_fold_forward_args& args,
                               Arguments& check) {
  const Tensor weight = check.input("weight", args.weight).required().floating().ranked(2, 2);
  const Tensor gain = check.input("norm_weight", args.norm_weight).required().ranked(1, 1);
  Modulation modulation = Modulation::parse(weight, gain, {});
  modulation.scale_offset = real("weight_offset", args.weight_offset);
  return {forward(weight, modulation, check.output("folded", args.folded, {weight}))};
}

FoldBackward FoldBackward::parse(const stepfuse_flash_norm_fold_backward_args& args,
                                 Arguments& check) {
  const Tensor dfolded = check.input("dfolded", args.dfolded).required().floating().ranked(2, 2);
  const Tensor weight = check.input("weight", args.weight);
  const Tensor gain = check.input("norm_weight", args.norm_weight).required();
  NormBackward op = backward(dfolded, weight, check.output("dweight", args.dweight, {dfolded}));
  op.gain = RmsGain::parse(gain, dfolded, args.weight_offset, STEPFUSE_NORM_ROUND_ONCE);
  op.dweight = parameter_gradient(check.output("dnorm_weight", args.dnorm_weight).needs(weight),
                                  gain, dfolded, args.accumulate);
  if (op.dweight.accumulate) op.dsum = op.dx;
  return {op};
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_modulate_forward, ModulateForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_modulate_backward, ModulateBackward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_gated_residual_forward, GatedResidualForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_gated_residual_backward, GatedResidualBackward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_flash_norm_fold_forward, FoldForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_flash_norm_fold_backward, FoldBackward)
