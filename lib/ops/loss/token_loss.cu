#include <climits>

#include "cuda/log_sum_exp.cuh"
#include "cuda/row_engine.cuh"
#include "cuda/sum.cuh"
#include "ops/loss/token_loss.h"

namespace stepfuse {
namespace {

using cuda::RowPattern;

// The pattern says what is wanted: statistics (kReduce), the gradient (kMap) or both (kMultiPass).
template <RowPattern kWanted>
struct TileKernel {
  static constexpr RowPattern kPattern = kWanted;
  static constexpr int kSlots = kWanted == RowPattern::kMultiPass ? 12 : 8;
  LossTile tile;
  Values bias;  // from the tile's first column on
  Values class_weight;
  bool plain;  // none of the options that a slot would otherwise test one by one

  explicit TileKernel(const LossTile& piece)
      : tile(piece),
        bias(piece.loss.bias.from(piece.columns.first)),
        class_weight(piece.loss.sums_class_weights()
                         ? piece.loss.class_weight.from(piece.columns.first)
                         : Values{}),
        plain(!bias && !piece.loss.softcap && piece.loss.label_smoothing == 0 &&
              !piece.loss.prediction) {}

  auto inputs() const { return std::array{tile.logits}; }
  bool aligned() const { return cuda::all_aligned(tile.dlogits, bias, class_weight); }
  bool peels() const {
    return !bias && !class_weight && cuda::is_in_step(tile.dlogits, tile.logits);
  }

  template <class Row>
  __device__ void operator()(Row& row) const {
    row.prefetch();  // waiting to learn whether the token is ignored would cost more than it saves
    [[maybe_unused]] const TokenLoss::TokenCounts counts = tile.loss.token_counts();
    const int64_t loss_row = tile.rows.first + row.index();
    const TokenLoss::Label label = tile.loss.label_of_row(loss_row);
    if constexpr (kPattern == RowPattern::kReduce) {
      measure(row, label);
    } else {
      const GradientTerms dz =
          label.kept ? tile.loss.gradient_terms(label, counts) : GradientTerms{};
      LogSumExp lse;
      if constexpr (kPattern == RowPattern::kMultiPass) lse = measure(row, label);
      if (!label.kept) return row.fill(tile.dlogits, 0);
      if constexpr (kPattern == RowPattern::kMap) lse = tile.loss.known_lse(loss_row, label);
      differentiate(row, tile.columns.find(label.target), dz, lse);
    }
  }

 private:
  template <class Slot>
  __device__ __forceinline__ auto logits(const Slot& slot) const {
    auto z = slot.input(0);
    if (bias) {
      const auto offsets = slot.parameter(bias);
      z = slot.map([&](int i) { return z[i] + offsets[i]; });
    }
    if (tile.loss.softcap) z = slot.map([&](int i) { return tile.loss.softcap(z[i]); });
    return z;
  }

  template <class Slot>
  __device__ __forceinline__ auto class_weights(const Slot& slot) const {
    return class_weight ? slot.parameter(class_weight) : slot.map([](int) { return 1.0F; });
  }

  template <class Row>
  __device__ __forceinline__ LogSumExp measure(Row& row, const TokenLoss::Label& label) const {
    const TokenLoss& loss = tile.loss;
    const int target = tile.columns.find(label.target);
    RowSummary stats;
    const auto add = [&](const auto& slot, const auto& z) {
      cuda::add_slot(stats.lse, slot, z);
      if (!slot.spans(target)) return;
      slot.each([&](int i) {
        if (slot.column(i) == target) tile.record_target(row.index(), z[i]);
      });
    };
    if (label.kept && plain) {
      row.for_each([&](const auto& slot) { add(slot, slot.input(0)); });
    } else if (label.kept) {
      row.for_each([&](const auto& slot) {
        const auto z = logits(slot);
        if (loss.prediction) {
          float best = stats.lse.max;
          slot.each([&](int i) {
            if (z[i] > best) stats.argmax = slot.column(i);
            best = fmaxf(best, z[i]);
          });
        }
        const RowSummary earlier = stats;
        add(slot, z);
        if (loss.label_smoothing > 0) {
          const auto w = class_weights(slot);
          stats.gap = earlier.gap_from(stats.lse.max) +
                      slot.sum(slot.map([&](int i) { return w[i] * (stats.lse.max - z[i]); }));
          stats.weight += slot.sum(w);
        }
      });
    }

    const RowSummary own = stats;
    stats.lse = row.reduce(stats.lse, cuda::MergeLogSumExp{});
    if (loss.label_smoothing > 0) {
      const auto sums = row.sum(cuda::Floats<2>{own.weight, own.gap_from(stats.lse.max)});
      stats.weight = sums[0];
      stats.gap = sums[1];
    }
    if (loss.prediction) {
      stats.argmax = row.reduce(
          own.lse.max == stats.lse.max ? stats.argmax : INT_MAX,
          [](int a, int b) { return min(a, b); }, INT_MAX);
    }
    if (label.kept && row.leader()) tile.record(row.index(), stats);
    return stats.lse;
  }

  template <class Row>
  __device__ __forceinline__ void differentiate(Row& row, int target, GradientTerms dz,
                                                LogSumExp lse) const {
    const TokenLoss& loss = tile.loss;
    const float exp_factor = dz.exp_factor(lse);
    const auto unsmoothed = [&](const auto& slot, const auto& z) {
      auto gradient = slot.map([&](int i) { return exp_factor * fast_exp(z[i] - lse.max); });
      if (slot.spans(target)) {
        slot.each([&](int i) { gradient[i] -= slot.column(i) == target ? dz.target : 0; });
      }
      return gradient;
    };
    if (plain) {
      return row.finish(
          [&](const auto& slot) { slot.store(tile.dlogits, unsmoothed(slot, slot.input(0))); });
    }
    row.finish([&](const auto& slot) {
      const auto z = logits(slot);
      auto gradient = unsmoothed(slot, z);
      if (loss.label_smoothing > 0) {
        const auto w = class_weights(slot);
        gradient = slot.map([&](int i) { return gradient[i] - dz.uniform * w[i]; });
      }
      if (loss.softcap) {
        gradient = slot.map([&](int i) { return gradient[i] * loss.softcap.slope(z[i]); });
      }
      slot.store(tile.dlogits, gradient);
    });
  }
};

}  // namespace

void run(CudaCall call, const CountTokens& step) {
  const TokenLoss& loss = step.loss;
  cuda::sum<TokenLoss::kCounts>(
      call, loss.count_items(), loss.sum_partials,
      [loss] __device__(int64_t item) { return loss.count_terms(item); },
      [loss] __device__(const std::array<double, TokenLoss::kCounts>& totals) {
        loss.write_counts(totals);
      });
}

void run(CudaCall call, const LossTile& tile) {
  const auto run_kernel = [&](const auto& kernel) {
    cuda::run_rows(call, tile.rows.count, tile.columns.count, kernel);
  };
  if (!tile.measure) return run_kernel(TileKernel<RowPattern::kMap>(tile));
  if (!tile.dlogits) return run_kernel(TileKernel<RowPattern::kReduce>(tile));
  run_kernel(TileKernel<RowPattern::kMultiPass>(tile));
}

void run(CudaCall call, const FinishLoss& step) {
  const TokenLoss& loss = step.loss;
  cuda::sum<TokenLoss::kTerms>(
      call, loss.tokens, loss.sum_partials,
      [loss] __device__(int64_t token) { return loss.finish_token(token); },
      [loss] __device__(const std::array<double, TokenLoss::kTerms>& totals) {
        loss.write_totals(totals);
      });
}

}  // namespace stepfuse
