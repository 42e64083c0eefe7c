#include "cuda/row_engine.cuh"
#include "cuda/sum.cuh"
#include "ops/kl_div/op.h"

namespace stepfuse {
namespace {

using cuda::RowPattern;
using Probability = KlDiv::Probability;

enum Input { kTarget, kX, kUpstream };

// value(probability, lane) for each lane, with one branch a slot on the target's form.
template <class Slot, class Value>
__device__ __forceinline__ auto map_targets(const KlDiv& op, const Slot& slot, const Value& value) {
  const auto target = slot.input(kTarget);
  if (op.log_target)
    return slot.map([&](int i) { return value(Probability::from_log(target[i]), i); });
  return slot.map([&](int i) { return value(Probability::from_value(target[i]), i); });
}

// kMap writes each element; kReduce writes each row's sum.
template <RowPattern kWanted>
struct Forward {
  static constexpr RowPattern kPattern = kWanted;
  static constexpr int kSlots = kWanted == RowPattern::kMap ? 2 : 8;
  KlDivForward op;
  float* row_sums;

  auto inputs() const { return std::array{op.target, op.x}; }
  bool aligned() const { return cuda::is_aligned(op.element_loss); }

  template <class Row>
  __device__ void operator()(Row& row) const {
    float sum = 0;
    if (op.keeps(row.index())) {
      row.finish([&](const auto& slot) {
        const auto x = slot.input(kX);
        const auto elements =
            map_targets(op, slot, [&](Probability t, int i) { return t.divergence(x[i]); });
        if constexpr (kPattern == RowPattern::kMap) slot.store(op.element_loss, elements);
        sum += slot.sum(elements);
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

struct Backward {
  static constexpr RowPattern kPattern = RowPattern::kMap;
  static constexpr int kSlots = 4;
  KlDivBackward op;
  float inverse_divisor;
  const float* counted_inverse_divisor;  // in its place, when the mask decides

  auto inputs() const { return std::array{op.target, op.x, op.delement_loss}; }
  bool aligned() const { return cuda::all_aligned(op.dx, op.dtarget); }

  template <class Row>
  __device__ void operator()(Row& row) const {
    if (!op.keeps(row.index())) {
      if (op.dx) row.fill(op.dx, 0);
      if (op.dtarget) row.fill(op.dtarget, 0);
      return;
    }
    const float scale =
        op.dloss.get() * (counted_inverse_divisor ? *counted_inverse_divisor : inverse_divisor);
    row.finish([&](const auto& slot) {
      auto g = slot.map([&](int) { return scale; });
      if (op.delement_loss) {
        const auto upstream = slot.input(kUpstream);
        g = slot.map([&](int i) { return scale * upstream[i]; });
      }
      if (op.dx) {
        slot.store(op.dx, map_targets(op, slot, [&](Probability t, int i) { return -g[i] * t.p; }));
      }
      if (op.dtarget) {
        const auto x = slot.input(kX);
        slot.store(op.dtarget, map_targets(op, slot, [&](Probability t, int i) {
                     return g[i] * t.slope(x[i]) * (op.log_target ? t.p : 1);
                   }));
      }
    });
  }
};

}  // namespace

void run(CudaCall call, const KlDivForward& op) {
  if (op.element_loss) {
    return cuda::run_rows(call, op.rows, op.width, Forward<RowPattern::kMap>{op, nullptr});
  }
  float* row_sums = call.workspace.take<float>(op.rows);
  cuda::run_rows(call, op.rows, op.width, Forward<RowPattern::kReduce>{op, row_sums});
  cuda::sum<2>(
      call, op.rows, cuda::take_sum_partials(call.workspace, op.rows, 2),
      [op, row_sums] __device__(int64_t row) {
        return std::array{row_sums[row], op.keeps(row) ? 1.0F : 0.0F};
      },
      [op] __device__(const std::array<double, 2>& totals) {
        op.loss.set(0, static_cast<float>(totals[0] * op.inverse_divisor(totals[1])));
      });
}

void run(CudaCall call, const KlDivBackward& op) {
  if (!op.dx && !op.dtarget) return;
  float* counted = nullptr;
  if (op.divisor_per_kept_row > 0) {
    counted = call.workspace.take<float>(1);
    cuda::sum<1>(
        call, op.rows, cuda::take_sum_partials(call.workspace, op.rows, 1),
        [op] __device__(int64_t row) { return std::array{op.keeps(row) ? 1.0F : 0.0F}; },
        [op, counted] __device__(const std::array<double, 1>& kept) {
          *counted = static_cast<float>(op.inverse_divisor(kept[0]));
        });
  }
  cuda::run_rows(call, op.rows, op.width,
                 Backward{op, static_cast<float>(op.inverse_divisor(0)), counted});
}

}  // namespace stepfuse
