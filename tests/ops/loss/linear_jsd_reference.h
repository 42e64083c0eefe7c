// The verifiers of the linear JSD loss.
#pragma once

#include "support/op_tester.h"

namespace stepfuse::test {

void VerifyLinearJsdForward(OpTester& test, const stepfuse_linear_jsd_forward_args& args);
void VerifyLinearJsdBackward(OpTester& test, const stepfuse_linear_jsd_backward_args& args);

// Copies the fields that the two directions share.
template <typename From, typename To>
To WithDistillation(const From& from, To to) {
  to.x = from.x;
  to.weight = from.weight;
  to.teacher_x = from.teacher_x;
  to.teacher_weight = from.teacher_weight;
  to.row_mask = from.row_mask;
  to.beta = from.beta;
  to.temperature = from.temperature;
  to.reduction = from.reduction;
  to.dloss = from.dloss;
  to.dx = from.dx;
  to.dweight = from.dweight;
  to.accumulate = from.accumulate;
  return to;
}

}  // namespace stepfuse::test
