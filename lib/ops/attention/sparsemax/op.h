// Sparsemax with no sort. From any tau that is too low, the entries above it give a better one,
// (their sum - 1) / their count, which is never too high. Each such step drops entries until none
// is left to drop, and tau is then exact. It starts from the largest entry less 1.
#pragma once

#include <stepfuse/softmax.h>

#include <cmath>

#include "core/arguments.h"
#include "core/call.h"
#include "ops/attention/causal.h"

namespace stepfuse {

struct SparsemaxForward : CausalRows {
  Rows x;
  Rows y;

  static stepfuse_sparsemax_forward_args defaults() { return {}; }
  static SparsemaxForward parse(const stepfuse_sparsemax_forward_args& args, Arguments& check);
};

struct SparsemaxBackward {
  int64_t rows = 0;
  int64_t width = 0;
  Rows dy;
  Rows y;
  Rows dx;

  static stepfuse_sparsemax_backward_args defaults() { return {}; }
  static SparsemaxBackward parse(const stepfuse_sparsemax_backward_args& args, Arguments& check);
};

// What to measure a row's entries from. Beside a large maximum the 1 would be rounded away, and
// subtracting it from its neighbours is exact. Subtracting a small one would blur entries near 0.
STEPFUSE_HOST_DEVICE float sparsemax_origin(float largest) {
  return std::fabs(largest) > 2 ? largest : 0;
}

void run(CpuCall call, const SparsemaxForward& op);
void run(CpuCall call, const SparsemaxBackward& op);
void run(CudaCall call, const SparsemaxForward& op);
void run(CudaCall call, const SparsemaxBackward& op);

}  // namespace stepfuse
