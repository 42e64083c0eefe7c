#include "cuda/row_engine.cuh"
#include "ops/loss/divergence/op.h"

namespace stepfuse {
namespace {

using cuda::RowPattern;

enum Input { kTarget, kX, kUpstream };

// value(element, lane) for each lane, with one branch a slot on the formula's form.
template <class Formula, class Slot, class Value>
__device__ __forceinline__ auto map_elements(const Formula& formula, const Slot& slot,
                                             const Value& value) {
  const auto target = slot.input(kTarget);
  const auto x = slot.input(kX);
  return formula.template with_form<std::is_same_v<typename Slot::Element, float>>(
      [&](const auto& form) {
        return slot.map([&](int i) { return value(form(x[i], target[i]), i); });
      });
}

// kMap writes each element; kReduce writes each row's sum.
template <class Formula, RowPattern kWanted>
struct Forward {
  static constexpr RowPattern kPattern = kWanted;
  static constexpr int kSlots = kWanted == RowPattern::kMap ? 2 : 8;
  DivergenceForward<Formula> op;
  float* row_sums;

  auto inputs() const { return std::array{op.target, op.x}; }
  bool aligned() const { return cuda::is_aligned(op.element_loss); }

  template <class Row>
  __device__ void operator()(Row& row) const {
    float sum = 0;
    if (op.reduction.keeps(row.index())) {
      row.finish([&](const auto& slot) {
        const auto losses = map_elements(
            op.formula, slot, [](DivergenceElement element, int) { return element.loss; });
        if constexpr (kPattern == RowPattern::kMap) slot.store(op.element_loss, losses);
        sum += slot.sum(losses);
      });
    } else if constexpr (kPattern == RowPattern::kMap) {
      row.fill(op.element_loss, 0);
    }
    if constexpr (kPattern == RowPattern::kReduce) {
      sum = row.sum(sum);
      if (row.leader()) row_sums[row.index()] = sum;
    }
  }
};

template <class Formula>
struct Backward {
  static constexpr RowPattern kPattern = RowPattern::kMap;
  static constexpr int kSlots = 4;
  DivergenceBackward<Formula> op;
  InverseDivisor inverse_divisor;

  auto inputs() const { return std::array{op.target, op.x, op.delement_loss}; }
  bool aligned() const { return cuda::all_aligned(op.dx, op.dtarget); }

  template <class Row>
  __device__ void operator()(Row& row) const {
    if (!op.reduction.keeps(row.index())) {
      if (op.dx) row.fill(op.dx, 0);
      if (op.dtarget) row.fill(op.dtarget, 0);
      return;
    }
    const float scale = op.dloss.get() * inverse_divisor.get();
    row.finish([&](const auto& slot) {
      auto g = slot.map([&](int) { return scale; });
      if (op.delement_loss) {
        const auto upstream = slot.input(kUpstream);
        g = slot.map([&](int i) { return scale * upstream[i]; });
      }
      if (!op.dtarget) {
        const auto dx_alone = [&](DivergenceElement element, int i) { return g[i] * element.dx; };
        return slot.store(op.dx, map_elements(op.formula, slot, dx_alone));
      }
      // The two gradients share their exponentials.
      auto dx = g;
      const auto dtarget = map_elements(op.formula, slot, [&](DivergenceElement element, int i) {
        dx[i] *= element.dx;
        return g[i] * element.dtarget;
      });
      if (op.dx) slot.store(op.dx, dx);
      slot.store(op.dtarget, dtarget);
    });
  }
};

}  // namespace

template <class Formula>
void run(CudaCall call, const DivergenceForward<Formula>& op) {
  const int64_t rows = op.reduction.rows;
  if (op.element_loss) {
    return cuda::run_rows(call, rows, op.width, Forward<Formula, RowPattern::kMap>{op, nullptr});
  }
  const TotalLoss total(op.reduction, {}, op.loss, call.workspace, Backend::kCuda);
  auto* const row_sums = static_cast<float*>(total.row_loss.data);
  cuda::run_rows(call, rows, op.width, Forward<Formula, RowPattern::kReduce>{op, row_sums});
  run(call, total);
}

template <class Formula>
void run(CudaCall call, const DivergenceBackward<Formula>& op) {
  if (!op.dx && !op.dtarget) return;
  const InvertDivisor invert_divisor(op.reduction, call.workspace, Backend::kCuda);
  cuda::run_rows(call, op.reduction.rows, op.width,
                 Backward<Formula>{op, run(call, invert_divisor)});
}

template void run(CudaCall, const DivergenceForward<KlDiv>&);
template void run(CudaCall, const DivergenceBackward<KlDiv>&);
template void run(CudaCall, const DivergenceForward<Jsd>&);
template void run(CudaCall, const DivergenceBackward<Jsd>&);
template void run(CudaCall, const DivergenceForward<Tvd>&);
template void run(CudaCall, const DivergenceBackward<Tvd>&);

}  // namespace stepfuse
