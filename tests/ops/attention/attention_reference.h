// The verifiers of multi-token attention.
#pragma once

#include "support/op_tester.h"

namespace stepfuse::test {

void VerifyAttentionForward(OpTester& test,
                            const stepfuse_multi_token_attention_forward_args& args);
void VerifyAttentionBackward(OpTester& test,
                             const stepfuse_multi_token_attention_backward_args& args);

}  // namespace stepfuse::test
