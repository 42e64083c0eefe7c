#include <algorithm>

#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/loss/token_loss.h"

namespace stepfuse {
namespace {

RowSummary summarize(const cpu::Floats& z, const cpu::Floats& class_weight) {
  const LogSumExp lse = LogSumExp::of(z);
  double weight = 0;
  double gap = 0;
  for (size_t j = 0; j < z.size(); ++j) {
    weight += class_weight[j];
    gap += class_weight[j] * (lse.max - z[j]);
  }
  return {lse, static_cast<float>(weight), static_cast<float>(gap),
          static_cast<int32_t>(std::max_element(z.begin(), z.end()) - z.begin())};
}

}  // namespace

void run(CpuCall /*call*/, const CountTokens& step) {
  const TokenLoss& loss = step.loss;
  loss.write_counts(cpu::sum<TokenLoss::kCounts>(
      loss.count_items(), [&](int64_t item) { return loss.count_terms(item); }));
}

void run(CpuCall /*call*/, const LossTile& tile) {
  const TokenLoss& loss = tile.loss;
  const int64_t width = tile.columns.count;
  const auto bias = cpu::load(loss.bias.from(tile.columns.first), width, 0);
  const auto class_weight = cpu::load(loss.class_weight.from(tile.columns.first), width, 1);

  cpu::for_each_row(tile.rows.count, width, [&](int64_t row) {
    const TokenLoss::Label label = loss.label_of_row(tile.rows.first + row);
    if (!label.kept) return cpu::store(tile.dlogits[row], cpu::Floats(width, 0));

    auto z = cpu::load(tile.logits[row], width);
    for (int64_t j = 0; j < width; ++j) z[j] = loss.softcap(z[j] + bias[j]);
    const int target = tile.columns.find(label.target);
    if (tile.measure) tile.record(row, summarize(z, class_weight));
    if (tile.measure && target >= 0) tile.record_target(row, z[target]);
    if (!tile.dlogits) return;

    const GradientTerms dz = loss.gradient_terms(label, loss.token_counts());
    const LogSumExp lse = loss.known_lse(tile.rows.first + row, label);
    const float exp_factor = dz.exp_factor(lse);
    cpu::store(tile.dlogits[row], width, [&](int64_t j) {
      return loss.softcap.slope(z[j]) *
             (exp_factor * std::exp(z[j] - lse.max) - dz.uniform * class_weight[j] -
              (j == target ? dz.target : 0));
    });
  });
}

void run(CpuCall /*call*/, const FinishLoss& step) {
  const TokenLoss& loss = step.loss;
  loss.write_totals(cpu::sum<TokenLoss::kTerms>(
      loss.tokens, [&](int64_t token) { return loss.finish_token(token); }));
}

}  // namespace stepfuse
