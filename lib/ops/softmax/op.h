#pragma once

#include <stepfuse/softmax.h>

#include "core/arguments.h"
#include "core/call.h"

namespace stepfuse {

struct Softmax {
  int64_t rows = 0;
  int64_t width = 0;
  float scale = 1;
  bool log = false;
  int64_t causal_queries = 0;  // 0 if there is no mask
  Rows y;

  // How many of a row's first columns are not masked.
  STEPFUSE_HOST_DEVICE int64_t visible(int64_t row) const {
    return causal_queries == 0 ? width : row % causal_queries + 1 + width - causal_queries;
  }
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

}  // namespace stepfuse
