// Attention in float64, one query at a time, and the calls that its tests make.
#pragma once

#include "support/op_tester.h"

namespace stepfuse::test::sdpa {

using ForwardArgs = stepfuse_sdpa_forward_args;
using BackwardArgs = stepfuse_sdpa_backward_args;

extern const OperatorOf<ForwardArgs> kForward;
extern const OperatorOf<BackwardArgs> kBackward;

struct Case {
  Dtype dtype = kBF16;
  int64_t batch = 1;
  int64_t seq = 0;
  int64_t kv_seq = seq;
  int64_t heads = 4;
  int64_t kv_heads = 2;
  int64_t head_dim = 64;
  bool causal = true;
  int64_t window = 0;
  std::vector<int64_t> documents{};  // their lengths, if they are packed
  bool shares_buffer = false;        // q, k and v are views of one, and so are their gradients
  bool is_head_major = false;        // as PyTorch's dense tensors are
};

// Both are tiled.
ForwardArgs Forward(OpTester& test, const Case& given);
BackwardArgs Backward(OpTester& test, const Case& given, const ForwardArgs& forward);

}  // namespace stepfuse::test::sdpa
