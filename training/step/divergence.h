#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace trainer {

enum class Health : uint8_t { kSound, kDiverged, kNotFinite };

// Tells a run that has diverged from one that met a bad batch or a spike in its loss. Losses are
// set against a baseline: that of the first step, or of a uniform guess if that is higher.
class DivergenceWatch {
 public:
  static constexpr int kMostBadStepsInARow = 5;

  explicit DivergenceWatch(int64_t vocab)
      : baseline_(std::max(1.0, std::log(static_cast<double>(vocab)))) {}

  void start(double weight_norm) { first_weight_norm_ = weight_norm; }

  // Returns whether the step was within the baseline, so that its batch can test later weights.
  bool add(double loss, bool skipped) {
    if (!skipped && !has_first_loss_) {
      baseline_ = std::max(baseline_, loss);
      has_first_loss_ = true;
    }
    const bool bad = skipped || !(loss <= kRuinedLoss * baseline_);
    if (!diverged()) bad_steps_ = bad ? bad_steps_ + 1 : 0;
    return !skipped && loss <= baseline_;
  }

  [[nodiscard]] bool last_step_was_bad() const { return bad_steps_ > 0; }
  [[nodiscard]] bool diverged() const { return bad_steps_ >= kMostBadStepsInARow; }

  // `loss` is the weights' on such a batch. It does not tell all: with huge weights a norm's sum of
  // squares overflows, its output is 0, and the loss is exactly a uniform guess's.
  [[nodiscard]] Health judge(double loss, double weight_norm) const {
    constexpr double kHugeGrowth = 200;
    const bool comparable = std::isfinite(first_weight_norm_);
    if (!std::isfinite(loss) || (comparable && !std::isfinite(weight_norm))) {
      return Health::kNotFinite;
    }
    const bool grew = comparable && weight_norm > kHugeGrowth * first_weight_norm_;
    return grew || loss > kRuinedLoss * baseline_ ? Health::kDiverged : Health::kSound;
  }

 private:
  static constexpr double kRuinedLoss = 1.5;  // times the baseline

  double baseline_;
  bool has_first_loss_ = false;
  double first_weight_norm_ = 0;
  int bad_steps_ = 0;
};

}  // namespace trainer
