#include "api/entry.h"
#include "ops/norm/flash_norm/op.h"

namespace stepfuse {
namespace {

constexpr int64_t kPreferredProductRows = 2048;

template <class Args>
Tensor parse_factors(const Args& args, Arguments& check, FlashNormLinear& op) {
  const Tensor x = check.input("x", args.x).required().floating().ranked(1);
  if (x.width() == 0)
    invalid(Fault::kShape, "x", " has shape ", x.shape(), ", expected at least one column");
  const Tensor weight = check.input("weight", args.weight).required().of({x.dtype()}).ranked(2, 2);
  op.rows = x.row_count();
  op.inputs = x.width();
  op.outputs = weight.size(0);
  op.x = x.matrix();
  op.weight = weight.shaped({op.outputs, op.inputs}).matrix();
  return x;
}

}  // namespace

stepfuse_flash_norm_linear_forward_args FlashNormForward::defaults() {
  stepfuse_flash_norm_linear_forward_args args{};
  args.eps = kDefaultRmsEps;
  return args;
}

FlashNormForward FlashNormForward::parse(const stepfuse_flash_norm_linear_forward_args& args,
                                         Arguments& check) {
  FlashNormForward op;
  const Tensor x = parse_factors(args, check, op);
  op.bias = check.input("bias", args.bias).parameter_of(x).shaped({op.outputs}).dense();
  op.eps = real("eps", args.eps, 0);
  op.y = check.output("y", args.y)
             .required()
             .of({x.dtype()})
             .shaped_as_rows_of(x, op.outputs)
             .matrix();
  op.rstd = check.output("rstd", args.rstd).f32().shaped(x.leading_shape()).values();
  return op;
}

WorkspaceSize FlashNormForward::workspace(Backend backend) const {
  const auto bytes = [&](int64_t most_rows) {
    Workspace counter;
    if (keeps_f32_product()) counter.take<float>(std::min(rows, most_rows) * outputs);
    return counter.used();
  };
  return {bytes(1), bytes(kPreferredProductRows) + preferred_gemm_workspace(backend)};
}

int64_t FlashNormForward::product_rows(size_t workspace_bytes, Backend backend) const {
  const auto rows_in = [&](size_t bytes) {
    const size_t whole = bytes / Workspace::kAlignment * Workspace::kAlignment;
    return std::min(rows, static_cast<int64_t>(whole / sizeof(float)) / outputs);
  };
  const size_t for_gemm = std::min(workspace_bytes, preferred_gemm_workspace(backend));
  return std::max(rows_in(workspace_bytes - for_gemm),
                  std::min(rows_in(workspace_bytes), kPreferredProductRows));
}

FlashNormBackward FlashNormBackward::parse(const stepfuse_flash_norm_linear_backward_args& args,
                                           Arguments& check) {
  FlashNormBackward op;
  const Tensor x = parse_factors(args, check, op);
  op.dy = check.input("dy", args.dy)
              .required()
              .of({x.dtype()})
              .shaped_as_rows_of(x, op.outputs)
              .matrix();
  op.rstd = check.input("rstd", args.rstd).required().f32().shaped(x.leading_shape()).values();
  op.accumulate = flag("accumulate", args.accumulate);
  op.dx = check.output("dx", args.dx).like(x).matrix();
  op.dweight = check.output("dweight", args.dweight)
                   .parameter_of(x)
                   .shaped({op.outputs, op.inputs})
                   .matrix();
  op.dbias = {check.output("dbias", args.dbias).parameter_of(x).shaped({op.outputs}).dense(),
              op.accumulate};
  return op;
}

WorkspaceSize FlashNormBackward::workspace(Backend backend) const {
  Workspace counter;
  if (dweight) take_normalized(counter);
  const size_t for_gemm = dx || dweight ? preferred_gemm_workspace(backend) : 0;
  const WorkspaceSize for_bias = bias_step().workspace(backend);
  return {std::max(counter.used(), for_bias.least),
          std::max(counter.used() + for_gemm, for_bias.preferred)};
}

Rows FlashNormBackward::take_normalized(Workspace& workspace) const {
  if (dx) return dx;
  return {workspace.take<char>(rows * inputs * size_of(x.dtype)), x.dtype, inputs};
}

NormBackward FlashNormBackward::bias_step() const {
  NormBackward step = NormBackward::of(dy, rows, outputs);
  step.dbias = dbias;
  return step;
}

NormBackward FlashNormBackward::norm_step() const {
  NormBackward step = NormBackward::of(dx, rows, inputs);
  step.kind = NormKind::kRms;
  step.x = x;
  step.rstd = rstd;
  step.dx = dx;
  return step;
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_flash_norm_linear_forward, FlashNormForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_flash_norm_linear_backward, FlashNormBackward)
