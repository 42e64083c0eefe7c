#pragma once

#include <chrono>
#include <string>

#include "device/profile.h"
#include "run/loop.h"

namespace trainer {

// Prints about a line a second, with the mean loss and speed of the steps since the line before.
class ProgressPrinter {
 public:
  ProgressPrinter(int64_t steps, bool projected)
      : steps_(steps), label_(projected ? " (projected)" : "") {}

  void add(const StepReport& report);
  void finish() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Window {
    int64_t steps = 0;
    int64_t tokens = 0;
    int64_t targets = 0;
    double loss_sum = 0;
    double milliseconds = 0;
    Clock::time_point opened = Clock::now();
  };

  void print_validation(int64_t step, double loss) const;

  int64_t steps_;
  const char* label_;
  int64_t taken_steps_ = 0;
  int64_t taken_tokens_ = 0;
  int64_t skipped_steps_ = 0;
  Clock::time_point started_ = Clock::now();
  Window window_;
};

// A table of a step's time by operator.
void print_profile(const std::vector<Profile::Row>& rows);

}  // namespace trainer
