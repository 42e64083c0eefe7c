#include "api/entry.h"
#include "ops/loss/linear_cross_entropy/op.h"
#include "ops/loss/token_loss_arguments.h"

namespace stepfuse {
namespace {

template <class Args>
struct LinearCrossEntropyCall : LinearCrossEntropy {
  static Args defaults() {
    auto args = token_loss_defaults<Args>();
    args.max_kept_tokens = -1;
    return args;
  }

  static LinearCrossEntropyCall parse(const Args& args, Arguments& check) {
    LinearCrossEntropyCall op{
        parse_head(args, check, [&](const Tensor& x, const Tensor& weight, int64_t vocab) {
          return parse_token_loss(args, check, x, weight, vocab);
        })};
    if constexpr (requires { args.int8_dweight; })
      op.head.int8_dweight = flag("int8_dweight", args.int8_dweight) && op.head.dweight;
    return op;
  }
};

using LinearCrossEntropyForward =
    LinearCrossEntropyCall<stepfuse_linear_cross_entropy_forward_args>;
using LinearCrossEntropyBackward =
    LinearCrossEntropyCall<stepfuse_linear_cross_entropy_backward_args>;

}  // namespace
}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_linear_cross_entropy_forward, LinearCrossEntropyForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_linear_cross_entropy_backward, LinearCrossEntropyBackward)
