#include "api/entry.h"
#include "ops/tensor/scale_add/op.h"

namespace stepfuse {

stepfuse_scale_add_args ScaleAdd::defaults() {
  stepfuse_scale_add_args args{};
  args.alpha.value = args.beta.value = 1;
  return args;
}

ScaleAdd ScaleAdd::parse(const stepfuse_scale_add_args& args, Arguments& check) {
  const Tensor x = check.input("x", args.x).required().floating();
  const Tensor y = check.input("y", args.y).floating().shaped(x.shape());
  const Tensor out = check.output("out", args.out, {x, y}).required().floating().shaped(x.shape());
  ScaleAdd op;
  op.layout = Layout<kOperands>::of(x.shape(), {x, y, out});
  op.alpha = check.scalar("alpha", args.alpha);
  op.beta = check.scalar("beta", args.beta);
  op.stochastic_rounding = flag("stochastic_rounding", args.stochastic_rounding);
  if (op.stochastic_rounding && out.dtype() != DType::kBF16) {
    invalid(Fault::kDtype, "out", " has dtype ", name_of(out.dtype()),
            ", expected BF16 with stochastic_rounding");
  }
  op.key = random_key(args.seed, RandomUse::kRounding);
  op.first_index = args.first_index;
  return op;
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_scale_add, ScaleAdd)
