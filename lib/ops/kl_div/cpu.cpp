#include <array>

#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/kl_div/op.h"

namespace stepfuse {
namespace {

double inverse_divisor(const KlDiv& op) {
  const auto [kept] =
      cpu::sum<1>(op.rows, [&](int64_t row) { return std::array{op.keeps(row) ? 1 : 0}; });
  return op.inverse_divisor(kept);
}

}  // namespace

void run(CpuCall /*call*/, const KlDivForward& op) {
  const auto total = cpu::sum_over_rows(op.rows, 1, [&](int64_t row, std::span<double> sum) {
    cpu::Floats elements(op.width, 0);
    if (op.keeps(row)) {
      const auto x = cpu::load(op.x[row], op.width);
      const auto target = cpu::load(op.target[row], op.width);
      for (int64_t i = 0; i < op.width; ++i)
        elements[i] = op.probability(target[i]).divergence(x[i]);
    }
    cpu::store(op.element_loss[row], elements);
    for (const float element : elements) sum[0] += element;
  });
  op.loss.set(0, static_cast<float>(total[0] * inverse_divisor(op)));
}

void run(CpuCall /*call*/, const KlDivBackward& op) {
  if (!op.dx && !op.dtarget) return;
  const float scale = op.dloss.get() * static_cast<float>(inverse_divisor(op));
  cpu::for_each_row(op.rows, op.width, [&](int64_t row) {
    cpu::Floats dx(op.width, 0);
    cpu::Floats dtarget(op.width, 0);
    if (op.keeps(row)) {
      const auto x = cpu::load(op.x[row], op.width);
      const auto target = cpu::load(op.target[row], op.width);
      const auto upstream = cpu::load(op.delement_loss[row], op.width, 1);
      for (int64_t i = 0; i < op.width; ++i) {
        const KlDiv::Probability t = op.probability(target[i]);
        dx[i] = -scale * upstream[i] * t.p;
        dtarget[i] = scale * upstream[i] * t.slope(x[i]) * (op.log_target ? t.p : 1);
      }
    }
    cpu::store(op.dx[row], dx);
    cpu::store(op.dtarget[row], dtarget);
  });
}

}  // namespace stepfuse
