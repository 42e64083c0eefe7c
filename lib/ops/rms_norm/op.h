#pragma once

#include <stepfuse/norm.h>

#include "core/arguments.h"
#include "core/call.h"
#include "ops/common/rms.h"

namespace stepfuse {

struct RmsNormForward {
  int64_t rows = 0;
  int64_t width = 0;
  Rows x;
  Rows residual;
  RmsGain gain;
  float eps = 0;
  Rows y;
  Rows sum;
  Values rstd;

  static stepfuse_rms_norm_forward_args defaults();
  static RmsNormForward parse(const stepfuse_rms_norm_forward_args& args, Arguments& check);
};

struct RmsNormBackward {
  int64_t rows = 0;
  int64_t width = 0;
  Rows dy;
  Rows x;
  Rows dsum;
  RmsGain gain;
  Values rstd;
  Rows dx;
  ParameterGradient dweight;

  static stepfuse_rms_norm_backward_args defaults() { return {}; }
  static RmsNormBackward parse(const stepfuse_rms_norm_backward_args& args, Arguments& check);
  WorkspaceSize workspace(Backend backend) const;
};

void run(CpuCall call, const RmsNormForward& op);
void run(CpuCall call, const RmsNormBackward& op);
void run(CudaCall call, const RmsNormForward& op);
void run(CudaCall call, const RmsNormBackward& op);

}  // namespace stepfuse
