#pragma once

#include <stepfuse/optimizer.h>

#include "core/arguments.h"
#include "core/call.h"

namespace stepfuse {

struct SumSquares {
  int64_t count = 0;
  Values x;
  Values out;
  bool accumulate = false;

  static stepfuse_sum_squares_args defaults() { return {}; }
  static SumSquares parse(const stepfuse_sum_squares_args& args, Arguments& check);
  WorkspaceSize workspace(Backend backend) const;

  STEPFUSE_HOST_DEVICE void write(double sum) const {
    out.set(0, static_cast<float>(accumulate ? out.get(0) + sum : sum));
  }
};

void run(CpuCall call, const SumSquares& op);
void run(CudaCall call, const SumSquares& op);

}  // namespace stepfuse
