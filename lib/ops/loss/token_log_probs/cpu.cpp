#include <algorithm>

#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/loss/token_log_probs/op.h"

namespace stepfuse {
namespace {

SoftmaxSummary summarize(const cpu::Floats& z, bool with_entropy) {
  SoftmaxSummary summary{LogSumExp::of(z)};
  summary.argmax = static_cast<int32_t>(std::max_element(z.begin(), z.end()) - z.begin());
  if (!with_entropy) return summary;
  double gap_sum = 0;
  for (const float logit : z) {
    const float gap = summary.lse.max - logit;
    gap_sum += weighted_gap(gap, std::exp(-gap));
  }
  summary.gap_sum = static_cast<float>(gap_sum);
  return summary;
}

}  // namespace

void run(CpuCall /*call*/, const LogProbTile& tile) {
  const LogProbs& loss = tile.loss;
  const int64_t width = tile.columns.count;
  const auto bias = cpu::load(loss.bias.from(tile.columns.first), width, 0);

  cpu::for_each_row(tile.rows.count, width, [&](int64_t row) {
    const LogProbs::Label label = loss.label_of_row(tile.rows.first + row);
    if (!label.kept) return cpu::store(tile.dlogits[row], cpu::Floats(width, 0));

    auto capped = cpu::load(tile.logits[row], width);
    cpu::Floats z(width);
    for (int64_t j = 0; j < width; ++j) {
      capped[j] = loss.softcap(capped[j] + bias[j]);
      z[j] = capped[j] * loss.inverse_temperature;
    }
    const int target = tile.columns.find(label.target);
    if (tile.measure) tile.record(row, summarize(z, loss.needs_entropy()));
    if (tile.measure && target >= 0) tile.record_target(row, z[target]);
    if (!tile.dlogits) return;

    const LogitGradient gradient = loss.gradient(label, tile.summary(row));
    cpu::store(tile.dlogits[row], width, [&](int64_t j) {
      return loss.softcap.slope(capped[j]) * gradient(z[j], j == target);
    });
  });
}

void run(CpuCall /*call*/, const FinishLogProbs& step) {
  for (int64_t token = 0; token < step.loss.tokens; ++token) step.loss.finish_token(token);
}

}  // namespace stepfuse
