#pragma once

#include <chrono>

#include "common/files.h"
#include "step/loop.h"

namespace trainer {

// Prints about a line a second, with the mean loss and speed of the steps since the line before.
class ProgressPrinter {
 public:
  ProgressPrinter(int64_t steps, int64_t step_tokens) : steps_(steps), step_tokens_(step_tokens) {}

  void add(const StepReport& report);
  // Throws an Error if every update was skipped: such a run has trained nothing.
  void finish() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Window {
    int64_t steps = 0;
    double loss_sum = 0;
    double milliseconds = 0;
    Clock::time_point opened = Clock::now();
  };

  int64_t steps_;
  int64_t step_tokens_;
  int64_t skipped_steps_ = 0;
  Clock::time_point started_ = Clock::now();
  Window window_;
};

// JSON Lines, one object a step. Each line is in the file as soon as its step is known.
class MetricsFile {
 public:
  MetricsFile(const Path& path, int64_t step_tokens, size_t peak_bytes)
      : file_(path), step_tokens_(step_tokens), peak_bytes_(peak_bytes) {}

  void add(const StepReport& report, size_t device_bytes);

 private:
  OutputFile file_;
  int64_t step_tokens_;
  size_t peak_bytes_;
};

}  // namespace trainer
