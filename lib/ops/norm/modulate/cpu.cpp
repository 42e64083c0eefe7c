#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/norm/modulate/op.h"

namespace stepfuse {

void run(CpuCall /*call*/, const Modulate& op) {
  cpu::for_each_row(op.rows, op.width, [&](int64_t row) {
    const auto y = cpu::modulated(op.modulation, row, cpu::load(op.x[row], op.width));
    const auto residual = cpu::load(op.residual[row], op.width, -0.0F);
    cpu::store(op.y[row], op.width, [&](int64_t i) { return y[i] + residual[i]; });
  });
}

}  // namespace stepfuse
