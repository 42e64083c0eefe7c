#include "cuda/log_sum_exp.cuh"
#include "cuda/row_engine.cuh"
#include "ops/loss/linear_jsd/op.h"

namespace stepfuse {
namespace {

enum Input { kStudent, kTeacher };

// Both rows stay on chip as the logits that they are. Each pass works its probabilities out again,
// since keeping them would take a rounding or twice the shared memory. Rows that are cut make one
// pass a launch, which is too rare to earn kernels of its own.
struct TileKernel {
  static constexpr cuda::RowPattern kPattern = cuda::RowPattern::kMultiPass;
  static constexpr int kSlots = 8;
  JsdTile tile;

  auto inputs() const { return std::array{tile.logits, tile.teacher_logits}; }
  bool aligned() const { return true; }

  // A dropped token makes no pass, but joins the reductions for the sake of its block's other rows.
  template <class Row>
  __device__ void operator()(Row& row) const {
    const int64_t token = tile.piece.first_row + row.index();
    const bool kept = tile.loss.reduction.keeps(token);
    const JsdTokenStats& stats = tile.loss.stats[token];
    const Normalizers totals = tile.makes(JsdTile::kNormalize)
                                   ? normalize(row, token, kept)
                                   : Normalizers{stats.student, stats.teacher};
    const LogSoftmax log_q(totals.student);
    const LogSoftmax log_p(totals.teacher);

    float sum_of_dx = 0;
    if (tile.makes(JsdTile::kSum)) sum_of_dx = sum(row, token, kept, log_q, log_p);
    if (!tile.makes(JsdTile::kDifferentiate)) return;
    if (!kept) return row.fill(tile.logits, 0);
    if (!tile.makes(JsdTile::kSum)) sum_of_dx = static_cast<float>(stats.dx);

    const float scale = tile.loss.gradient_scale(token);
    row.finish([&](const auto& slot) {
      const auto dlogit = [&](float x, DivergenceElement element, int) {
        return scale * JsdLoss::dlogit(x, element.dx, sum_of_dx);
      };
      slot.store(tile.logits, map_elements(slot, log_q, log_p, dlogit));
    });
  }

 private:
  struct Normalizers {
    LogSumExp student;
    LogSumExp teacher;
  };

  // Never fused with what follows, so that every pass sees the very value whose maximum was taken.
  template <class Slot>
  __device__ __forceinline__ auto tempered(const Slot& slot, Input model) const {
    const auto z = slot.input(model);
    return slot.map([&](int i) { return __fmul_rn(z[i], tile.loss.inverse_temperature); });
  }

  // value(the student's log-probability, element, lane) for each lane.
  template <class Slot, class Value>
  __device__ __forceinline__ auto map_elements(const Slot& slot, LogSoftmax log_q, LogSoftmax log_p,
                                               const Value& value) const {
    const auto z = tempered(slot, kStudent);
    const auto teacher_z = tempered(slot, kTeacher);
    return tile.loss.formula.template with_form<std::is_same_v<typename Slot::Element, float>>(
        [&](const auto& form) {
          return slot.map([&](int i) {
            const float x = log_q(z[i]);
            return value(x, form(x, log_p(teacher_z[i])), i);
          });
        });
  }

  template <class Row>
  __device__ __forceinline__ Normalizers normalize(Row& row, int64_t token, bool kept) const {
    Normalizers totals;
    if (kept) {
      row.for_each([&](const auto& slot) {
        cuda::add_slot(totals.student, slot, tempered(slot, kStudent));
        cuda::add_slot(totals.teacher, slot, tempered(slot, kTeacher));
      });
    }
    totals.student = row.reduce(totals.student, cuda::MergeLogSumExp{});
    totals.teacher = row.reduce(totals.teacher, cuda::MergeLogSumExp{});
    if (row.leader()) tile.record_normalizers(token, totals.student, totals.teacher);
    return totals;
  }

  // Records the sums of the elements' loss and dx, and returns the second.
  template <class Row>
  __device__ __forceinline__ float sum(Row& row, int64_t token, bool kept, LogSoftmax log_q,
                                       LogSoftmax log_p) const {
    enum Term { kLoss, kDx };
    std::array<float, 2> sums{};
    if (kept) {
      row.for_each([&](const auto& slot) {
        typename Row::Slot::Lanes dx;
        sums[kLoss] +=
            slot.sum(map_elements(slot, log_q, log_p, [&](float, DivergenceElement element, int i) {
              dx[i] = element.dx;
              return element.loss;
            }));
        sums[kDx] += slot.sum(dx);
      });
    }
    sums = row.sum(sums);
    if (row.leader()) tile.record_sums(token, sums[kLoss], sums[kDx]);
    return sums[kDx];
  }
};

}  // namespace

void run(CudaCall call, const JsdTile& tile) {
  cuda::run_rows(call, tile.piece.rows, tile.piece.columns, TileKernel{tile});
}

}  // namespace stepfuse
