#include <vector>

#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/mlp/gated/op.h"

namespace stepfuse {
namespace {

std::vector<Activated> activated_row(const GatedForward& op, int64_t row,
                                     const Activation& activation) {
  const auto gate = cpu::load(op.gate[row], op.width);
  std::vector<Activated> f(op.width);
  std::visit(
      [&](const auto& activate) {
        for (int64_t i = 0; i < op.width; ++i) f[i] = activate(gate[i]);
      },
      activation);
  return f;
}

}  // namespace

void run(CpuCall /*call*/, const GatedForward& op, const Activation& activation) {
  cpu::for_each_row(op.rows, op.width, [&](int64_t row) {
    const auto f = activated_row(op, row, activation);
    const auto up = cpu::load(op.up[row], op.width);
    cpu::store(op.y[row], op.width, [&](int64_t i) { return f[i].value * up[i]; });
  });
}

void run(CpuCall /*call*/, const GatedBackward& op, const Activation& activation) {
  if (!op.dgate && !op.dup && !op.y) return;
  cpu::for_each_row(op.rows, op.width, [&](int64_t row) {
    const auto f = activated_row(op, row, activation);
    const auto up = cpu::load(op.up[row], op.width);
    const auto dy = cpu::load(op.dy[row], op.width);
    cpu::store(op.dgate[row], op.width, [&](int64_t i) { return dy[i] * up[i] * f[i].slope; });
    cpu::store(op.dup[row], op.width, [&](int64_t i) { return dy[i] * f[i].value; });
    cpu::store(op.y[row], op.width, [&](int64_t i) { return f[i].value * up[i]; });
  });
}

}  // namespace stepfuse
