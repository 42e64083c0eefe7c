#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace trainer {

// Tells a run that has diverged from one that met a bad batch or a spike in its loss.
class DivergenceWatch {
 public:
  static constexpr int kMostBadStepsInARow = 5;

  explicit DivergenceWatch(int64_t vocab)
      : uniform_loss_(std::max(1.0, std::log(static_cast<double>(vocab)))) {}

  // A loss far above both the first and a uniform guess's is not. Nor is NaN.
  [[nodiscard]] bool is_sound(double loss) const {
    constexpr double kFarAbove = 4;
    return loss <= kFarAbove * std::max(uniform_loss_, first_loss_);
  }

  // Returns whether the step was sound.
  bool add(double loss, bool skipped) {
    if (!skipped && first_loss_ == 0) first_loss_ = loss;
    const bool sound = !skipped && is_sound(loss);
    if (!diverged()) bad_steps_ = sound ? 0 : bad_steps_ + 1;
    return sound;
  }

  [[nodiscard]] bool last_step_was_bad() const { return bad_steps_ > 0; }
  [[nodiscard]] bool diverged() const { return bad_steps_ >= kMostBadStepsInARow; }

 private:
  double uniform_loss_;
  double first_loss_ = 0;
  int bad_steps_ = 0;
};

}  // namespace trainer
