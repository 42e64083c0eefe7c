#pragma once

#include <stepfuse/rope.h>

#include <array>

#include "core/arguments.h"
#include "core/call.h"
#include "ops/rope/rotary.h"

namespace stepfuse {

struct Rope {
  struct Side {
    Heads in;
    Heads out;  // not given if this side has no work
  };

  Rotary rotary;
  Direction direction = Direction::kForward;
  std::array<Side, 2> sides;  // q and k
};

struct RopeForward : Rope {
  static stepfuse_rope_forward_args defaults() { return {}; }
  static RopeForward parse(const stepfuse_rope_forward_args& args, Arguments& check);
};

struct RopeBackward : Rope {
  static stepfuse_rope_backward_args defaults() { return {}; }
  static RopeBackward parse(const stepfuse_rope_backward_args& args, Arguments& check);
};

void run(CpuCall call, const Rope& op);
void run(CudaCall call, const Rope& op);

}  // namespace stepfuse
