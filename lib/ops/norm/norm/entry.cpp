#include "api/entry.h"
#include "cuda/scratch.h"
#include "ops/norm/norm/op.h"

namespace stepfuse {
namespace {

constexpr double kDefaultLayerEps = 1e-5;

Tensor parse_x(const stepfuse_tensor& view, Arguments& check, NormKind kind, Norm& op) {
  const Tensor x = check.input("x", view).required().floating().ranked(1);
  op.kind = kind;
  op.rows = x.row_count();
  op.width = x.width();
  op.x = x.rows();
  return x;
}

Values parse_columns(const Tensor& parameter, const Tensor& x) {
  return parameter.parameter_of(x).shaped({x.width()}).dense();
}

Values parse_statistic(const Tensor& statistic, const Tensor& x) {
  return statistic.f32().shaped(x.leading_shape()).values();
}

template <class Args>
void parse_forward(const Args& args, Arguments& check, const Tensor& x, NormForward& op) {
  const Tensor scale = check.input("scale", args.scale);
  op.modulation = Modulation::parse(x, scale, check.input("shift", args.shift));
  op.eps = real("eps", args.eps, 0);
  op.y = check.output("y", args.y, {x}).required().like(x).rows();
  op.rstd = parse_statistic(check.output("rstd", args.rstd), x);
}

template <class Args>
void parse_backward(const Args& args, Arguments& check, const Tensor& x, const Tensor& weight,
                    const Tensor& dsum, NormBackward& op) {
  const Tensor dy = check.input("dy", args.dy).required().like(x);
  const Tensor scale = check.input("scale", args.scale);
  op.dy = dy.rows();
  op.dsum = dsum.like(x).rows();
  op.rstd = parse_statistic(check.input("rstd", args.rstd).required(), x);
  op.dx = check.output("dx", args.dx, {dy, dsum}).like(x).rows();
  op.dweight =
      parameter_gradient(check.output("dweight", args.dweight), weight, x, args.accumulate);
  const Tensor dscale = check.output("dscale", args.dscale).needs(scale);
  const Tensor dshift = check.output("dshift", args.dshift);
  op.modulation = Modulation::parse(x, scale, {}, {dscale, dshift});
  op.dscale = dscale.rows();
  op.dshift = dshift.rows();
}

}  // namespace

stepfuse_rms_norm_forward_args RmsNormForward::defaults() {
  stepfuse_rms_norm_forward_args args{};
  args.eps = kDefaultRmsEps;
  return args;
}

RmsNormForward RmsNormForward::parse(const stepfuse_rms_norm_forward_args& args, Arguments& check) {
  RmsNormForward op;
  const Tensor x = parse_x(args.x, check, NormKind::kRms, op);
  const Tensor residual = check.input("residual", args.residual).like(x);
  op.residual = residual.rows();
  op.gain =
      RmsGain::parse(check.input("weight", args.weight), x, args.weight_offset, args.rounding);
  parse_forward(args, check, x, op);
  op.sum = check.output("sum", args.sum, {x, residual}).needs(residual).like(x).rows();
  op.amax = check.output("amax", args.amax).f32().single().values();
  return op;
}

RmsNormBackward RmsNormBackward::parse(const stepfuse_rms_norm_backward_args& args,
                                       Arguments& check) {
  RmsNormBackward op;
  const Tensor x = parse_x(args.x, check, NormKind::kRms, op);
  const Tensor weight = check.input("weight", args.weight);
  op.gain = RmsGain::parse(weight, x, args.weight_offset, args.rounding);
  parse_backward(args, check, x, weight, check.input("dsum", args.dsum), op);
  return op;
}

stepfuse_layer_norm_forward_args LayerNormForward::defaults() {
  stepfuse_layer_norm_forward_args args{};
  args.eps = kDefaultLayerEps;
  return args;
}

LayerNormForward LayerNormForward::parse(const stepfuse_layer_norm_forward_args& args,
                                         Arguments& check) {
  LayerNormForward op;
  const Tensor x = parse_x(args.x, check, NormKind::kLayer, op);
  op.gain.weight = parse_columns(check.input("weight", args.weight), x);
  op.bias = parse_columns(check.input("bias", args.bias), x);
  parse_forward(args, check, x, op);
  op.mean = parse_statistic(check.output("mean", args.mean), x);
  return op;
}

LayerNormBackward LayerNormBackward::parse(const stepfuse_layer_norm_backward_args& args,
                                           Arguments& check) {
  LayerNormBackward op;
  const Tensor x = parse_x(args.x, check, NormKind::kLayer, op);
  const Tensor weight = check.input("weight", args.weight);
  op.gain.weight = parse_columns(weight, x);
  op.bias = parse_columns(check.input("bias", args.bias), x);
  op.mean = parse_statistic(check.input("mean", args.mean).required(), x);
  parse_backward(args, check, x, weight, {}, op);
  op.dbias = {parse_columns(check.output("dbias", args.dbias), x), op.dweight.accumulate};
  return op;
}

bool NormBackward::combines_sums() const {
  if (!is_modulated()) return false;
  const auto is_strided = [&](const Rows& gradient) {
    return gradient && gradient.stride != width;
  };
  return dweight || dbias || (dscale && (gain.weight || bias)) || is_strided(dscale) ||
         is_strided(dshift);
}

WorkspaceSize NormBackward::workspace(Backend backend) const {
  if (backend == Backend::kCpu || (!sums_products() && !sums_dy())) return {};
  Workspace sums;
  if (combines_sums()) sums.take<float>(2 * modulation.samples * width);
  return cuda::column_sum_workspace(rows, column_sums() * width, modulation.samples)
      .plus(sums.used());
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_rms_norm_forward, RmsNormForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_rms_norm_backward, RmsNormBackward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_layer_norm_forward, LayerNormForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_layer_norm_backward, LayerNormBackward)
