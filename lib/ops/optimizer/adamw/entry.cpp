#include "api/entry.h"
#include "ops/optimizer/adamw/int8_moments.h"
#include "ops/optimizer/adamw/op.h"

namespace stepfuse {
namespace {

AdamW::Beta parse_beta(const char* name, double beta) {
  if (number(name, beta, 0, 1) == 1) invalid(Fault::kValue, name, " is 1, expected less than 1");
  return {static_cast<float>(beta), static_cast<float>(1 - beta),
          static_cast<float>(std::log(beta))};
}

Values parse_scale(const Tensor& scale, const Tensor& moment) {
  if (moment.dtype() != DType::kI8) return scale.absent_because("the moments are not I8").dense();
  const int64_t blocks = ceil_div(moment.count(), int8_moments::kBlockSize);
  if (scale.required().f32().count() != blocks) {
    invalid(Fault::kShape, scale.name(), " has shape ", scale.shape(), ", expected ", blocks,
            " elements: one for each ", int8_moments::kBlockSize, " of ", moment.name());
  }
  return scale.dense();
}

}  // namespace

stepfuse_adamw_args AdamW::defaults() {
  stepfuse_adamw_args args{};
  args.lr.value = 1e-3;
  args.step.value = 1;
  args.grad_factor.value = 1;
  args.beta1 = 0.9;
  args.beta2 = 0.999;
  args.eps = 1e-8;
  args.weight_decay = 0.01;
  return args;
}

AdamW AdamW::parse(const stepfuse_adamw_args& args, Arguments& check) {
  const Tensor param = check.output("param", args.param).required().floating();
  const Tensor master = check.output("master", args.master).f32();
  const Tensor grad = check.input("grad", args.grad).required().floating();
  const Tensor m =
      check.output("exp_avg", args.exp_avg).required().of({DType::kF32, DType::kBF16, DType::kI8});
  const Tensor v = check.output("exp_avg_sq", args.exp_avg_sq).required().of({m.dtype()});
  if (param.dtype() == DType::kF16 && !master)
    invalid(Fault::kDtype, "param", " has dtype F16, which needs master");
  for (const Tensor& tensor : {param, master, grad, m, v}) tensor.shaped(param.shape()).dense();

  AdamW op;
  op.layout = Layout<kOperands>::of(
      param.shape(), {master ? master : param, grad, m, v, master ? param : Tensor{}});
  const Tensor m_scale = check.output("exp_avg_scale", args.exp_avg_scale);
  const Tensor v_scale = check.output("exp_avg_sq_scale", args.exp_avg_sq_scale);
  op.exp_avg_scale = parse_scale(m_scale, m);
  op.exp_avg_sq_scale = parse_scale(v_scale, v);
  v_scale.like(m_scale);
  if (m_scale && args.first_index % int8_moments::kBlockSize != 0) {
    invalid(Fault::kValue, "first_index", " is ", args.first_index, ", expected a multiple of ",
            int8_moments::kBlockSize, ": a shard of I8 moments starts at the start of a block");
  }
  op.lr = check.scalar("lr", args.lr);
  op.step = check.scalar("step", args.step);
  op.grad_factor = check.scalar("grad_factor", args.grad_factor);
  op.skip = check.scalar("skip", args.skip);
  if (!op.lr.tensor) number("lr", args.lr.value, 0);
  if (!op.step.tensor) number("step", args.step.value, 1);
  op.beta1 = parse_beta("beta1", args.beta1);
  op.beta2 = parse_beta("beta2", args.beta2);
  op.eps = real("eps", args.eps, 0);
  op.weight_decay = real("weight_decay", args.weight_decay, 0);
  op.key = random_key(args.seed, RandomUse::kOptimizer);
  op.first_index = args.first_index;
  op.follows_param = flag("follow_param", args.follow_param) && master;
  return op;
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_adamw, AdamW)
