#include "api/entry.h"
#include "ops/tensor/copy/op.h"

namespace stepfuse {

Copy Copy::parse(const stepfuse_copy_args& args, Arguments& check) {
  const Tensor x = check.input("x", args.x).required();
  const Tensor out = check.output("out", args.out, {x}).required().shaped(x.shape());
  if (is_float(x.dtype())) {
    out.floating();
  } else {
    out.of({x.dtype()});
  }
  return {Layout<kOperands>::of(x.shape(), {x, out})};
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_copy, Copy)
