#pragma once

#include <stepfuse/softmax.h>

#include "core/arguments.h"
#include "core/call.h"
#include "ops/attention/causal.h"

namespace stepfuse {

struct Softmax : CausalRows {
  float scale = 1;
  bool log = false;
  Rows y;
};

struct SoftmaxForward : Softmax {
  Rows x;

  static stepfuse_softmax_forward_args defaults();
  static SoftmaxForward parse(const stepfuse_softmax_forward_args& args, Arguments& check);
};

struct SoftmaxBackward : Softmax {
  Rows dy;
  Rows dx;

  static stepfuse_softmax_backward_args defaults();
  static SoftmaxBackward parse(const stepfuse_softmax_backward_args& args, Arguments& check);
};

void run(CpuCall call, const SoftmaxForward& op);
void run(CpuCall call, const SoftmaxBackward& op);
void run(CudaCall call, const SoftmaxForward& op);
void run(CudaCall call, const SoftmaxBackward& op);
// These say whether the rows were dense, short and unaligned, as they need.
bool run_short_rows(const CudaCall& call, const SoftmaxForward& op);
bool run_short_rows(const CudaCall& call, const SoftmaxBackward& op);

}  // namespace stepfuse
