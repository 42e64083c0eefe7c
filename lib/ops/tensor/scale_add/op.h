#pragma once

#include <stepfuse/elementwise.h>

#include "core/arguments.h"
#include "core/call.h"
#include "core/layout.h"
#include "core/random.h"

namespace stepfuse {

struct ScaleAdd {
  enum Operand { kX, kY, kOut, kOperands };
  Layout<kOperands> layout;
  Scalar alpha;
  Scalar beta;
  bool stochastic_rounding = false;
  uint64_t key = 0;
  uint64_t first_index = 0;

  static stepfuse_scale_add_args defaults();
  static ScaleAdd parse(const stepfuse_scale_add_args& args, Arguments& check);

  // The result for element `index`, ready to store.
  STEPFUSE_HOST_DEVICE float combine(float scaled_x, float y_scale, float y, int64_t index) const {
    const float value = layout.operands[kY] ? fmaf(y_scale, y, scaled_x) : scaled_x;
    if (!stochastic_rounding) return value;
    return round_to_bf16_stochastically(value, random_bits(key, first_index + index));
  }
};

void run(CpuCall call, const ScaleAdd& op);
void run(CudaCall call, const ScaleAdd& op);

}  // namespace stepfuse
