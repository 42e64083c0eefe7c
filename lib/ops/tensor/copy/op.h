#pragma once

#include <stepfuse/elementwise.h>

#include "core/arguments.h"
#include "core/call.h"
#include "core/layout.h"

namespace stepfuse {

struct Copy {
  enum Operand { kX, kOut, kOperands };
  Layout<kOperands> layout;

  static stepfuse_copy_args defaults() { return {}; }
  static Copy parse(const stepfuse_copy_args& args, Arguments& check);

  constexpr bool casts() const { return layout.operands[kX].dtype != layout.operands[kOut].dtype; }
};

void run(CpuCall call, const Copy& op);
void run(CudaCall call, const Copy& op);

}  // namespace stepfuse
