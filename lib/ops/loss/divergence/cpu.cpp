#include <vector>

#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/loss/divergence/op.h"

namespace stepfuse {
namespace {

template <class Formula>
std::vector<DivergenceElement> elements_of(const Divergence<Formula>& op, int64_t row) {
  const auto x = cpu::load(op.x[row], op.width);
  const auto target = cpu::load(op.target[row], op.width);
  std::vector<DivergenceElement> elements(op.width);
  op.formula.with_form([&](const auto& form) {
    for (int64_t i = 0; i < op.width; ++i) elements[i] = form(x[i], target[i]);
  });
  return elements;
}

}  // namespace

template <class Formula>
void run(CpuCall /*call*/, const DivergenceForward<Formula>& op) {
  const RowReduction& reduction = op.reduction;
  const auto total = cpu::sum_over_rows(reduction.rows, 1, [&](int64_t row, std::span<double> sum) {
    if (!reduction.keeps(row)) return cpu::store(op.element_loss[row], cpu::Floats(op.width, 0));
    const auto elements = elements_of(op, row);
    cpu::store(op.element_loss[row], op.width, [&](int64_t i) { return elements[i].loss; });
    for (const DivergenceElement& element : elements) sum[0] += element.loss;
  });
  const double inverse_divisor = reduction.inverse_divisor(reduction.count_kept_rows());
  op.loss.set(0, static_cast<float>(total[0] * inverse_divisor));
}

template <class Formula>
void run(CpuCall call, const DivergenceBackward<Formula>& op) {
  if (!op.dx && !op.dtarget) return;
  const InvertDivisor invert_divisor(op.reduction, call.workspace, Backend::kCpu);
  const float scale = op.dloss.get() * run(call, invert_divisor).get();
  cpu::for_each_row(op.reduction.rows, op.width, [&](int64_t row) {
    cpu::Floats dx(op.width, 0);
    cpu::Floats dtarget(op.width, 0);
    if (op.reduction.keeps(row)) {
      const auto elements = elements_of(op, row);
      const auto upstream = cpu::load(op.delement_loss[row], op.width, 1);
      for (int64_t i = 0; i < op.width; ++i) {
        dx[i] = scale * upstream[i] * elements[i].dx;
        dtarget[i] = scale * upstream[i] * elements[i].dtarget;
      }
    }
    cpu::store(op.dx[row], dx);
    cpu::store(op.dtarget[row], dtarget);
  });
}

template void run(CpuCall, const DivergenceForward<KlDiv>&);
template void run(CpuCall, const DivergenceBackward<KlDiv>&);
template void run(CpuCall, const DivergenceForward<Jsd>&);
template void run(CpuCall, const DivergenceBackward<Jsd>&);
template void run(CpuCall, const DivergenceForward<Tvd>&);
template void run(CpuCall, const DivergenceBackward<Tvd>&);

}  // namespace stepfuse
