#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/rms_norm/op.h"

namespace stepfuse {

void run(CpuCall /*call*/, const RmsNormForward& op) {
  const cpu::RmsRows norm(op.gain, op.x.dtype, op.width);
  cpu::for_each_row(op.rows, op.width, [&](int64_t row) {
    auto s = cpu::load(op.x[row], op.width);
    if (op.residual) {
      const auto residual = cpu::load(op.residual[row], op.width);
      for (int64_t i = 0; i < op.width; ++i) s[i] = round_to(op.x.dtype, s[i] + residual[i]);
      cpu::store(op.sum[row], s);
    }
    const float rstd = cpu::reciprocal_rms(s, op.eps);
    op.rstd.set(row, rstd);
    cpu::store(op.y[row], norm.forward(s, rstd));
  });
}

void run(CpuCall /*call*/, const RmsNormBackward& op) {
  if (!op.dx && !op.dweight) return;
  const cpu::RmsRows norm(op.gain, op.x.dtype, op.width);
  const auto backward_row = [&](int64_t row, std::span<double> dweight) {
    const auto dx = norm.backward(cpu::load(op.dy[row], op.width), cpu::load(op.x[row], op.width),
                                  op.rstd.get(row), dweight);
    const auto dsum = cpu::load(op.dsum[row], op.width);
    cpu::store(op.dx[row], op.width, [&](int64_t i) { return dx[i] + dsum[i]; });
  };
  cpu::store(op.dweight, cpu::sum_over_rows(op.rows, op.dweight ? op.width : 0, backward_row));
}

}  // namespace stepfuse
