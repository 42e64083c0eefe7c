#pragma once

#include <stepfuse/optimizer.h>

#include <cmath>

#include "core/arguments.h"
#include "core/call.h"

namespace stepfuse {

struct ClipFactor {
  int64_t count = 0;
  Values sum_squares;
  Scalar grad_scale;
  float max_norm = 0;
  Values norm;
  Values factor;
  Values skip;
  Values step;

  static stepfuse_clip_factor_args defaults();
  static ClipFactor parse(const stepfuse_clip_factor_args& args, Arguments& check);
  WorkspaceSize workspace(Backend backend) const;

  STEPFUSE_HOST_DEVICE void write(double total) const {
    const float scale = grad_scale.get();
    const auto length = static_cast<float>(scale * sqrt(total));
    const bool finite = std::isfinite(length);
    const float clip = max_norm > 0 ? fminf(1, max_norm / (length + 1e-6F)) : 1;
    norm.set(0, length);
    factor.set(0, finite ? scale * clip : 0);
    skip.set_integer(0, finite ? 0 : 1);
    if (step && finite) step.set_integer(0, step.get_integer(0) + 1);
  }
};

void run(CpuCall call, const ClipFactor& op);
void run(CudaCall call, const ClipFactor& op);

}  // namespace stepfuse
