// Cross-entropy's arithmetic for one token, shared by both back ends and by the plain and linear
// operators. They run three steps: CountTokens, LossTile for each piece of the logits, FinishLoss.
#pragma once

#include <array>
#include <cstdint>

#include "core/call.h"
#include "core/log_sum_exp.h"
#include "core/views.h"
#include "ops/loss/softcap.h"
#include "ops/loss/token_targets.h"

namespace stepfuse {

// What a row's loss needs of all of its logits z. Pieces of a row merge.
struct RowSummary {
  LogSumExp lse;
  // Only with label smoothing: the sums of w_j and of w_j (lse.max - z_j). Measuring from the
  // largest logit keeps a small loss exact beside large logits.
  float weight = 0;
  float gap = 0;
  int32_t argmax = 0;  // only with a prediction

  // From a maximum that is at least this one's.
  STEPFUSE_HOST_DEVICE float gap_from(float max) const {
    return gap + weigh(weight, max - lse.max);
  }

  // `later` covers higher columns, so it loses a tie.
  STEPFUSE_HOST_DEVICE RowSummary merged_with(const RowSummary& later) const {
    const LogSumExp both = LogSumExp::merge(lse, later.lse);
    return {both, weight + later.weight, gap_from(both.max) + later.gap_from(both.max),
            later.lse.max > lse.max ? later.argmax : argmax};
  }
};

struct RowStats {
  RowSummary summary;
  float target_logit;  // only for a valid target
};

// dz_j = (probability + per_lse * L) * p_j - uniform * w_j - target * [j = t]
struct GradientTerms {
  float probability;
  float per_lse;
  float uniform;
  float target;

  // The factor of exp(z_j - row.max).
  STEPFUSE_HOST_DEVICE float exp_factor(LogSumExp row) const {
    return (per_lse == 0 ? probability : probability + per_lse * row.value()) *
           fast_reciprocal(row.sum);
  }
};

struct TokenLoss : TokenTargets {
  // Summed over tokens: the count kept, and their targets' class weights; over classes: all
  // weights.
  enum Count { kKept, kTargetWeight, kClassWeight, kCounts };
  // Summed over tokens, after the first two counts.
  enum Term { kNll = kClassWeight, kZLoss, kTerms };

  float inverse_vocab = 0;
  Values bias;
  Values class_weight;
  Values token_weight;
  float label_smoothing = 0;
  float z_loss_scale = 0;
  Softcap softcap;
  bool mean = false;
  bool has_denominator = false;
  Scalar denominator;

  Scalar dloss;
  Values dtoken_loss;
  Values saved_lse;  // with it, a backward call measures nothing

  bool is_forward = false;
  Values loss;
  Values z_loss;
  Values token_loss;
  Values lse;
  Values prediction;
  Values invalid_count;

  float* counts = nullptr;
  RowStats* stats = nullptr;
  float* softmax_sums = nullptr;  // with saved_lse
  double* sum_partials = nullptr;

  void take_scratch(Workspace& workspace, Backend backend);

  constexpr bool measures() const { return !saved_lse; }
  constexpr bool has_results() const { return is_forward; }
  constexpr bool counts_tokens() const { return mean && !has_denominator; }
  constexpr bool sums_class_weights() const { return class_weight && label_smoothing > 0; }
  constexpr bool needs_counts(bool wants_gradient) const {
    return sums_class_weights() || (wants_gradient && counts_tokens());
  }
  constexpr int64_t count_items() const {
    return sums_class_weights() && vocab > tokens ? vocab : tokens;
  }

  STEPFUSE_HOST_DEVICE float target_weight(const Label& label) const {
    return is_valid(label) ? class_weight.get_or(label.target, 1) : 1;
  }

  STEPFUSE_HOST_DEVICE float mean_class_weight() const {
    return sums_class_weights() ? counts[kClassWeight] * inverse_vocab : 1;
  }

  // 1 / Z and 1 / n.
  struct Scales {
    float nll = 1;
    float z_loss = 1;
  };

  template <class Counts>
  STEPFUSE_HOST_DEVICE Scales scales(const Counts& totals) const {
    if (!mean) return {};
    const float n = has_denominator ? denominator.get() : static_cast<float>(totals[kKept]);
    if (n == 0) return {0, 0};
    return {fast_reciprocal(has_denominator ? n : static_cast<float>(totals[kTargetWeight])),
            fast_reciprocal(n)};
  }

  STEPFUSE_HOST_DEVICE std::array<float, kCounts> count_terms(int64_t item) const {
    std::array<float, kCounts> terms{};
    if (sums_class_weights() && item < vocab) terms[kClassWeight] = class_weight.get(item);
    if (item >= tokens) return terms;
    if (const Label label = label_of_token(item); label.kept) {
      terms[kKept] = 1;
      terms[kTargetWeight] = target_weight(label);
    }
    return terms;
  }

  STEPFUSE_HOST_DEVICE void write_counts(const std::array<double, kCounts>& totals) const {
    for (int i = 0; i < kCounts; ++i) counts[i] = static_cast<float>(totals[i]);
  }

  // Of a row whose measuring, if any, is complete.
  STEPFUSE_HOST_DEVICE LogSumExp known_lse(int64_t row, const Label& label) const {
    if (measures()) return stats[row].summary.lse;
    return {saved_lse.get(label.token), softmax_sums[label.token]};
  }

  using TokenCounts = std::array<float, kClassWeight>;  // the counts before that one

  // For a gradient. Apart from gradient_terms, so that they can load while the label does.
  STEPFUSE_HOST_DEVICE TokenCounts token_counts() const {
    return counts_tokens() ? TokenCounts{counts[kKept], counts[kTargetWeight]} : TokenCounts{};
  }

  // For a kept token. It needs no logits, so it can be on its way while they load.
  STEPFUSE_HOST_DEVICE GradientTerms gradient_terms(const Label& label,
                                                    const TokenCounts& totals) const {
    const Scales scale = scales(totals);
    const float upstream = is_valid(label) ? dloss.get() * token_weight.get_or(label.token, 1) *
                                                 dtoken_loss.get_or(label.token, 1)
                                           : kNaN;
    const float at_target = upstream * scale.nll * (1 - label_smoothing) * target_weight(label);
    const float smoothing = upstream * scale.nll * label_smoothing;
    return {at_target + smoothing * mean_class_weight(), upstream * scale.z_loss * 2 * z_loss_scale,
            smoothing * inverse_vocab, at_target};
  }

  // Writes a token's outputs and returns its share of the totals.
  STEPFUSE_HOST_DEVICE std::array<float, kTerms> finish_token(int64_t token) const {
    const Label label = label_of_token(token);
    const int64_t row = row_of(token);
    std::array<float, kTerms> terms{};
    float log_partition = 0;
    int64_t predicted = -1;
    if (label.kept) {
      const bool valid = is_valid(label) && row < rows;
      const RowSummary measured =
          row < rows ? stats[row].summary : RowSummary{{kNaN, kNaN}, 0, 0, -1};
      log_partition = measured.lse.value();
      predicted = measured.argmax;
      terms[kKept] = 1;
      terms[kTargetWeight] = target_weight(label);
      const float weight = token_weight.get_or(token, 1);
      terms[kNll] =
          valid ? weight * nll(measured, stats[row].target_logit, terms[kTargetWeight]) : kNaN;
      if (z_loss_scale > 0) terms[kZLoss] = weight * z_loss_scale * log_partition * log_partition;
      if (!valid) raise_counter(invalid_count);
    }
    token_loss.set(token, terms[kNll] + terms[kZLoss]);
    lse.set(token, log_partition);
    prediction.set_integer(token, predicted);
    return terms;
  }

  STEPFUSE_HOST_DEVICE void write_totals(const std::array<double, kTerms>& totals) const {
    const Scales scale = scales(totals);
    const double z_total = totals[kZLoss] * scale.z_loss;
    loss.set(0, static_cast<float>(totals[kNll] * scale.nll + z_total));
    z_loss.set(0, static_cast<float>(z_total));
  }

 private:
  STEPFUSE_HOST_DEVICE float nll(const RowSummary& row, float target_logit, float weight) const {
    // Subtracting before adding the logarithm keeps a small loss exact beside large logits.
    const float at_target = weight * (row.lse.max - target_logit + logf(row.lse.sum));
    if (label_smoothing == 0) return at_target;
    const float uniform = mean_class_weight() * logf(row.lse.sum) + row.gap * inverse_vocab;
    return (1 - label_smoothing) * at_target + label_smoothing * uniform;
  }
};

// Fills loss.counts.
struct CountTokens {
  TokenLoss loss;
};

// One piece of the logits. Measuring takes a row's pieces in order; a gradient needs the whole row
// measured, in this piece or before.
struct LossTile {
  TokenLoss loss;
  Span rows;
  Span columns;
  Rows logits;  // the piece's own first element
  bool measure = false;
  Rows dlogits;  // optional; may be logits

  // Whoever holds the target's logit records it, apart from the rest.
  STEPFUSE_HOST_DEVICE void record_target(int64_t row, float logit) const {
    loss.stats[rows.first + row].target_logit = logit;
  }

  STEPFUSE_HOST_DEVICE void record(int64_t row, RowSummary piece) const {
    piece.argmax += static_cast<int32_t>(columns.first);
    RowSummary& whole = loss.stats[rows.first + row].summary;
    whole = columns.first == 0 ? piece : whole.merged_with(piece);
  }
};

// Writes every output from loss.stats.
struct FinishLoss {
  TokenLoss loss;
};

void run(CpuCall call, const CountTokens& step);
void run(CpuCall call, const LossTile& tile);
void run(CpuCall call, const FinishLoss& step);
void run(CudaCall call, const CountTokens& step);
void run(CudaCall call, const LossTile& tile);
void run(CudaCall call, const FinishLoss& step);

}  // namespace stepfuse
