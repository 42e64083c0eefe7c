// The verifiers of linear cross-entropy.
#pragma once

#include "support/op_tester.h"

namespace stepfuse::test {

void VerifyLinearForward(OpTester& test, const stepfuse_linear_cross_entropy_forward_args& args);
void VerifyLinearBackward(OpTester& test, const stepfuse_linear_cross_entropy_backward_args& args);

// Copies the fields that the two directions share beside the loss's options.
template <typename From, typename To>
To WithHead(const From& from, To to) {
  to.x = from.x;
  to.weight = from.weight;
  to.bias = from.bias;
  to.max_kept_tokens = from.max_kept_tokens;
  to.dx = from.dx;
  to.dweight = from.dweight;
  to.dbias = from.dbias;
  to.accumulate = from.accumulate;
  return to;
}

}  // namespace stepfuse::test
