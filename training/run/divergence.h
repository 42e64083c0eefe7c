#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace trainer {

enum class Health : uint8_t { kSound, kDiverged, kNotFinite };

// Tells a run that has diverged from one that met a bad batch or a spike in its loss. Losses are
// set against a baseline: that of the first step, or of a uniform distribution if that is higher.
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
    if (!too_many_bad_steps()) bad_steps_ = bad ? bad_steps_ + 1 : 0;
    return !skipped && loss <= baseline_;
  }

  [[nodiscard]] bool last_step_was_bad() const { return bad_steps_ > 0; }
  [[nodiscard]] bool too_many_bad_steps() const { return bad_steps_ >= kMostBadStepsInARow; }
  [[nodiscard]] bool diverged() const { return beyond_repair_ || too_many_bad_steps(); }

  // `loss` is measured on such a batch. It is not enough alone: with huge weights a norm's sum of
  // squares overflows, its output is 0, and the loss is exactly a uniform distribution's.
  Health judge(double loss, double weight_norm) {
    constexpr double kHugeGrowth = 200;
    const bool comparable = std::isfinite(first_weight_norm_);
    const bool finite = std::isfinite(loss) && (!comparable || std::isfinite(weight_norm));
    const bool grew = comparable && weight_norm > kHugeGrowth * first_weight_norm_;
    // A loss may come down again, but no run recovers from these.
    beyond_repair_ |= !finite || grew;
    if (!finite) return Health::kNotFinite;
    return grew || loss > kRuinedLoss * baseline_ ? Health::kDiverged : Health::kSound;
  }

 private:
  static constexpr double kRuinedLoss = 1.5;  // times the baseline

  double baseline_;
  bool has_first_loss_ = false;
  double first_weight_norm_ = 0;
  int bad_steps_ = 0;
  bool beyond_repair_ = false;
};

}  // namespace trainer
