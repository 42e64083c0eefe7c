// For a loss's backward pass, sums each row again whose saved lse is coarse, as in one that a mask
// has filled with -1e9. The row's softmax is then divided by that sum.
#pragma once

#include "core/call.h"
#include "core/log_sum_exp.h"
#include "core/views.h"
#include "ops/loss/softcap.h"

namespace stepfuse {

struct SoftmaxSums {
  int64_t tokens;
  int64_t vocab;
  Rows logits;
  Softcap softcap;
  Values lse;
  float* sums;  // out, for each token: of exp(z - lse), or 1 where lse is exact enough

  STEPFUSE_HOST_DEVICE float term(int64_t token, int64_t column, float saved) const {
    return fast_exp(softcap(logits[token].get(column)) - saved);
  }
};

void run(CpuCall call, const SoftmaxSums& step);
void run(CudaCall call, const SoftmaxSums& step);

}  // namespace stepfuse
