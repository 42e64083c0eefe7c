#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/swiglu/op.h"

namespace stepfuse {

void run(CpuCall /*call*/, const SwiGluForward& op) {
  cpu::for_each_row(op.rows, op.width, [&](int64_t row) {
    const auto gate = cpu::load(op.gate[row], op.width);
    const auto up = cpu::load(op.up[row], op.width);
    cpu::store(op.y[row], op.width, [&](int64_t i) { return op.activate(gate[i]).value * up[i]; });
  });
}

void run(CpuCall /*call*/, const SwiGluBackward& op) {
  if (!op.dgate && !op.dup && !op.y) return;
  cpu::for_each_row(op.rows, op.width, [&](int64_t row) {
    const auto gate = cpu::load(op.gate[row], op.width);
    const auto up = cpu::load(op.up[row], op.width);
    const auto dy = cpu::load(op.dy[row], op.width);
    std::vector<SwiGlu::Activation> f(op.width);
    for (int64_t i = 0; i < op.width; ++i) f[i] = op.activate(gate[i]);
    cpu::store(op.dgate[row], op.width, [&](int64_t i) { return dy[i] * up[i] * f[i].slope; });
    cpu::store(op.dup[row], op.width, [&](int64_t i) { return dy[i] * f[i].value; });
    cpu::store(op.y[row], op.width, [&](int64_t i) { return f[i].value * up[i]; });
  });
}

}  // namespace stepfuse
