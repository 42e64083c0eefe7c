#pragma once

#include <stepfuse/elementwise.h>

#include <cmath>
#include <numbers>

#include "core/arguments.h"
#include "core/call.h"
#include "core/layout.h"
#include "core/random.h"

namespace stepfuse {

struct Fill {
  Layout<1> layout;
  stepfuse_distribution distribution = STEPFUSE_DISTRIBUTION_CONSTANT;
  float shift = 0;
  float scale = 1;
  int64_t integer_value = 0;  // for an integer dtype
  uint64_t key = 0;
  uint64_t first_index = 0;

  static stepfuse_fill_args defaults();
  static Fill parse(const stepfuse_fill_args& args, Arguments& check);

  constexpr bool fills_floats() const { return is_float(layout.operands[0].dtype); }

  STEPFUSE_HOST_DEVICE float value(int64_t index) const {
    if (distribution == STEPFUSE_DISTRIBUTION_CONSTANT) return shift;
    const uint64_t bits = random_bits(key, first_index + index);
    float draw = static_cast<float>(static_cast<uint32_t>(bits >> 40)) * 0x1p-24F;
    if (distribution == STEPFUSE_DISTRIBUTION_NORMAL) {
      // Box-Muller, with a second uniform from the low bits.
      const float turn = static_cast<float>(static_cast<uint32_t>(bits) >> 8) * 0x1p-24F;
      draw = sqrtf(-2 * logf(1 - draw)) * cosf(2 * std::numbers::pi_v<float> * turn);
    }
    return fmaf(scale, draw, shift);
  }
};

void run(CpuCall call, const Fill& op);
void run(CudaCall call, const Fill& op);

}  // namespace stepfuse
