// Both directions run a LogProbTile on each piece of the logits. The backward pass measures its
// rows again: each is on chip anyway, and its softmax then belongs to the very logits that it made.
#pragma once

#include <cfloat>
#include <cstdint>

#include "core/call.h"
#include "core/log_sum_exp.h"
#include "ops/loss/softcap.h"
#include "ops/loss/token_targets.h"

namespace stepfuse {

// gap * exp(-gap), given the exponential. It is 0 at an infinite gap, and NaN at a NaN.
STEPFUSE_HOST_DEVICE float weighted_gap(float gap, float weight) {
  return fminf(gap, FLT_MAX) * weight;
}

// What a token's results need of all of its logits z. Pieces of a row merge.
struct SoftmaxSummary {
  LogSumExp lse;
  // Of weighted_gap(lse.max - z_j), whose terms cannot cancel. Only with an entropy.
  float gap_sum = 0;
  int32_t argmax = 0;  // only with a prediction

  // Subtracting before adding the logarithm keeps this exact beside large logits.
  STEPFUSE_HOST_DEVICE float log_prob(float z) const { return (z - lse.max) - logf(lse.sum); }
  STEPFUSE_HOST_DEVICE float mean_gap() const { return gap_sum / lse.sum; }
  STEPFUSE_HOST_DEVICE float entropy() const { return logf(lse.sum) + mean_gap(); }

  // `later` covers higher columns, so it loses a tie.
  STEPFUSE_HOST_DEVICE SoftmaxSummary merged_with(const SoftmaxSummary& later) const {
    const LogSumExp whole = LogSumExp::merge(lse, later.lse);
    return {whole, gap_sum_from(whole.max) + later.gap_sum_from(whole.max),
            later.lse.max > lse.max ? later.argmax : argmax};
  }

 private:
  STEPFUSE_HOST_DEVICE float gap_sum_from(float higher_max) const {
    const float rise = higher_max - lse.max;
    const float weight = fast_exp(-rise);
    return weight * gap_sum + weighted_gap(rise, weight) * lse.sum;
  }
};

// The gradient of one row's logits, before the softcap's slope.
class LogitGradient {
 public:
  STEPFUSE_HOST_DEVICE LogitGradient(const SoftmaxSummary& row, float dlog_prob, float dentropy)
      : max_(row.lse.max),
        at_target_(dlog_prob),
        per_weight_(-(dlog_prob + dentropy * row.mean_gap()) / row.lse.sum),
        per_gap_(dentropy / row.lse.sum) {}

  // dlog_prob ([j = t] - p_j) - dentropy p_j (log p_j + entropy). The logarithm of the row's sum
  // cancels in the last factor, which leaves mean_gap - gap_j.
  STEPFUSE_HOST_DEVICE float operator()(float z, bool is_target) const {
    const float gap = max_ - z;
    const float weight = fast_exp(-gap);
    return per_weight_ * weight + (is_target ? at_target_ : 0) +
           per_gap_ * weighted_gap(gap, weight);
  }

 private:
  float max_;
  float at_target_;
  float per_weight_;
  float per_gap_;
};

struct LogProbs : TokenTargets {
  Values bias;
  Softcap softcap;
  float inverse_temperature = 1;

  Values dlog_prob;
  Values dentropy;

  Values log_prob;
  Values entropy;
  Values prediction;
  Values invalid_count;

  // One of each for a row.
  SoftmaxSummary* summaries = nullptr;
  float* target_logits = nullptr;  // only for a valid target

  void take_scratch(Workspace& workspace, Backend /*backend*/) {
    summaries = workspace.take<SoftmaxSummary>(rows);
    target_logits = workspace.take<float>(rows);
  }

  constexpr bool has_results() const { return static_cast<bool>(log_prob); }
  constexpr bool needs_entropy() const { return entropy || dentropy; }

  // For a kept token.
  STEPFUSE_HOST_DEVICE LogitGradient gradient(const Label& label, const SoftmaxSummary& row) const {
    const float scale = is_valid(label) ? inverse_temperature : kNaN;
    return {row, scale * dlog_prob.get_or(label.token, 0), scale * dentropy.get_or(label.token, 0)};
  }

  // Writes a token's outputs.
  STEPFUSE_HOST_DEVICE void finish_token(int64_t token) const {
    const Label label = label_of_token(token);
    if (!label.kept) return write(token, 0, 0, -1);
    const int64_t row = row_of(token);
    if (!is_valid(label) || row >= rows) {
      raise_counter(invalid_count);
      return write(token, kNaN, kNaN, -1);
    }
    const SoftmaxSummary summary = summaries[row];
    // The sum is NaN if a logit is NaN or +inf, and 0 if all are -inf.
    write(token, summary.log_prob(target_logits[row]), summary.entropy(),
          summary.lse.sum > 0 ? summary.argmax : -1);
  }

 private:
  STEPFUSE_HOST_DEVICE void write(int64_t token, float of_target, float nats, int64_t top) const {
    log_prob.set(token, of_target);
    entropy.set(token, nats);
    prediction.set_integer(token, top);
  }
};

// One piece of the logits. Measuring takes a row's pieces in order. A gradient needs the whole row
// measured: in earlier steps, or in this one if the piece holds whole rows.
struct LogProbTile {
  LogProbs loss;
  Span rows;
  Span columns;
  Rows logits;  // the piece's own first element
  bool measure = false;
  Rows dlogits;  // optional; may be logits

  // These count rows and columns within the piece.

  STEPFUSE_HOST_DEVICE SoftmaxSummary& summary(int64_t row) const {
    return loss.summaries[rows.first + row];
  }

  STEPFUSE_HOST_DEVICE void record(int64_t row, SoftmaxSummary piece) const {
    piece.argmax += static_cast<int32_t>(columns.first);
    summary(row) = columns.first == 0 ? piece : summary(row).merged_with(piece);
  }

  // Whoever holds the target's logit records it, apart from the rest.
  STEPFUSE_HOST_DEVICE void record_target(int64_t row, float z) const {
    loss.target_logits[rows.first + row] = z;
  }
};

// Writes every output from what the tiles recorded.
struct FinishLogProbs {
  LogProbs loss;
};

void run(CpuCall call, const LogProbTile& tile);
void run(CpuCall call, const FinishLogProbs& step);
void run(CudaCall call, const LogProbTile& tile);
void run(CudaCall call, const FinishLogProbs& step);

}  // namespace stepfuse
