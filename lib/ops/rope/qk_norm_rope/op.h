#pragma once

#include <stepfuse/rope.h>

#include <array>

#include "core/arguments.h"
#include "core/call.h"
#include "ops/norm/rms.h"
#include "ops/rope/rotary.h"

namespace stepfuse {

// A warp must hold a whole head.
inline constexpr int64_t kMaxNormedHeadDim = 512;

struct QkNormRopeForward {
  struct Side {
    Heads x;
    RmsGain gain;
    Heads y;
  };

  Rotary rotary;
  float eps = 0;
  std::array<Side, 2> sides;  // q and k

  static stepfuse_qk_norm_rope_forward_args defaults();
  static QkNormRopeForward parse(const stepfuse_qk_norm_rope_forward_args& args, Arguments& check);
};

struct QkNormRopeBackward {
  struct Side {
    Heads x;
    RmsGain gain;
    Heads dy;
    Heads dx;
    ParameterGradient dweight;

    // In a token.
    constexpr int64_t heads_to_visit() const { return dx || dweight ? x.count : 0; }
  };

  Rotary rotary;
  float eps = 0;
  std::array<Side, 2> sides;

  static stepfuse_qk_norm_rope_backward_args defaults();
  static QkNormRopeBackward parse(const stepfuse_qk_norm_rope_backward_args& args,
                                  Arguments& check);
  WorkspaceSize workspace(Backend backend) const;
};

void run(CpuCall call, const QkNormRopeForward& op);
void run(CpuCall call, const QkNormRopeBackward& op);
void run(CudaCall call, const QkNormRopeForward& op);
void run(CudaCall call, const QkNormRopeBackward& op);

}  // namespace stepfuse
