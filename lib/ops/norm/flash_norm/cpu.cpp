#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/norm/flash_norm/op.h"

namespace stepfuse {

void run(CpuCall /*call*/, const ScaleByRstd& op) {
  const auto bias = cpu::load(op.bias, op.width);
  cpu::for_each_row(op.rows, op.width + op.x_width, [&](int64_t row) {
    const float rstd =
        op.x ? cpu::reciprocal_rms(cpu::load(op.x[row], op.x_width), op.eps) : op.rstd.get(row);
    if (op.x) op.rstd.set(row, rstd);
    const auto source = cpu::load(op.source[row], op.width);
    cpu::store(op.out[row], op.width, [&](int64_t i) { return rstd * source[i] + bias[i]; });
  });
}

void run(CpuCall call, const FlashNormForward& op) { multiply_then_scale(call, op); }

}  // namespace stepfuse
