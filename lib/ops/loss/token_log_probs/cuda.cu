#include <climits>

#include "cuda/log_sum_exp.cuh"
#include "cuda/row_engine.cuh"
#include "ops/loss/token_log_probs/op.h"

namespace stepfuse {
namespace {

// A row stays on chip as the GEMM wrote it, for up to three passes: the logsumexp; the entropy and
// the prediction, which need the maximum; and the gradient. One kernel serves both directions,
// since the GEMMs take most of the time.
struct TileKernel {
  static constexpr cuda::RowPattern kPattern = cuda::RowPattern::kMultiPass;
  static constexpr int kSlots = 8;
  LogProbTile tile;
  Values bias;  // from the tile's first column on

  auto inputs() const { return std::array{tile.logits}; }
  bool aligned() const { return cuda::all_aligned(tile.dlogits, bias); }

  // An ignored token makes no pass, but joins the reductions for the sake of its block's other
  // rows.
  template <class Row>
  __device__ void operator()(Row& row) const {
    const LogProbs& loss = tile.loss;
    const LogProbs::Label label = loss.label_of_row(tile.rows.first + row.index());
    const int target = tile.columns.find(label.target);
    SoftmaxSummary summary;
    if (tile.measure) summary = measure(row, label.kept, target);
    if (!tile.dlogits) return;
    if (!label.kept) return row.fill(tile.dlogits, 0);
    if (!tile.measure) summary = tile.summary(row.index());

    const LogitGradient gradient = loss.gradient(label, summary);
    row.finish([&](const auto& slot) {
      const auto logits = capped(slot);
      auto dlogits =
          slot.map([&](int i) { return gradient(tempered(logits[i]), slot.column(i) == target); });
      if (loss.softcap) {
        dlogits = slot.map([&](int i) { return dlogits[i] * loss.softcap.slope(logits[i]); });
      }
      slot.store(tile.dlogits, dlogits);
    });
  }

 private:
  template <class Slot>
  __device__ __forceinline__ auto capped(const Slot& slot) const {
    auto logits = slot.input(0);
    if (bias) {
      const auto offsets = slot.parameter(bias);
      logits = slot.map([&](int i) { return logits[i] + offsets[i]; });
    }
    if (tile.loss.softcap) logits = slot.map([&](int i) { return tile.loss.softcap(logits[i]); });
    return logits;
  }

  // Never fused with what follows, so that every pass sees the very value whose maximum was taken.
  __device__ __forceinline__ float tempered(float logit) const {
    return __fmul_rn(logit, tile.loss.inverse_temperature);
  }

  template <class Row>
  __device__ __forceinline__ SoftmaxSummary measure(Row& row, bool kept, int target) const {
    const LogProbs& loss = tile.loss;
    LogSumExp lse;
    if (kept) {
      row.for_each([&](const auto& slot) {
        const auto logits = capped(slot);
        const auto z = slot.map([&](int i) { return tempered(logits[i]); });
        cuda::add_slot(lse, slot, z);
        if (!slot.spans(target)) return;
        slot.each([&](int i) {
          if (slot.column(i) == target) tile.record_target(row.index(), z[i]);
        });
      });
    }
    lse = row.reduce(lse, cuda::MergeLogSumExp{});

    float gap_sum = 0;
    int argmax = row.width() - 1;  // where no logit is finite, none equals the maximum
    if (kept && (loss.needs_entropy() || loss.prediction)) {
      row.for_each([&](const auto& slot) {
        const auto logits = capped(slot);
        const auto gap = slot.map([&](int i) { return lse.max - tempered(logits[i]); });
        gap_sum +=
            slot.sum(slot.map([&](int i) { return weighted_gap(gap[i], fast_exp(-gap[i])); }));
        if (!loss.prediction) return;
        slot.each([&](int i) {
          if (gap[i] == 0) argmax = min(argmax, slot.column(i));
        });
      });
    }
    if (loss.needs_entropy()) gap_sum = row.sum(gap_sum);
    if (loss.prediction) {
      argmax = row.reduce(
          argmax, [](int a, int b) { return min(a, b); }, INT_MAX);
    }
    const SoftmaxSummary summary{lse, gap_sum, argmax};
    if (kept && row.leader()) tile.record(row.index(), summary);
    return summary;
  }
};

}  // namespace

void run(CudaCall call, const LogProbTile& tile) {
  cuda::run_rows(call, tile.rows.count, tile.columns.count,
                 TileKernel{tile, tile.loss.bias.from(tile.columns.first)});
}

void run(CudaCall call, const FinishLogProbs& step) {
  const LogProbs& loss = step.loss;
  cuda::for_each_index(call, loss.tokens,
                       [loss] __device__(int64_t token) { loss.finish_token(token); });
}

}  // namespace stepfuse
