// The verifiers of the tiled MLP.
#pragma once

#include "support/op_tester.h"

namespace stepfuse::test {

void VerifyMlpForward(OpTester& test, const stepfuse_tiled_mlp_forward_args& args);
void VerifyMlpBackward(OpTester& test, const stepfuse_tiled_mlp_backward_args& args);

// Copies the fields that the two directions share.
template <typename From, typename To>
To WithMlp(const From& from, To to) {
  to.x = from.x;
  to.gate_weight = from.gate_weight;
  to.up_weight = from.up_weight;
  to.down_weight = from.down_weight;
  to.activation = from.activation;
  to.tile_rows = from.tile_rows;
  return to;
}

}  // namespace stepfuse::test
