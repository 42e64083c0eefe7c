#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>

namespace trainer {

// A linear warm-up to the peak, then half a cosine down to peak * final_ratio at the last step.
struct Schedule {
  int64_t steps = 0;
  int64_t warmup_steps = 0;
  double peak = 0;
  double final_ratio = 1;

  // Steps count from 1.
  [[nodiscard]] double learning_rate(int64_t step) const {
    if (step <= warmup_steps) {
      return peak * static_cast<double>(step) / static_cast<double>(warmup_steps);
    }
    const double progress = static_cast<double>(step - warmup_steps - 1) /
                            static_cast<double>(std::max<int64_t>(steps - warmup_steps - 1, 1));
    return peak * std::lerp(final_ratio, 1.0, (1 + std::cos(std::numbers::pi * progress)) / 2);
  }
};

}  // namespace trainer
