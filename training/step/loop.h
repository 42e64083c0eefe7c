#pragma once

#include <functional>

#include "data/dataset.h"
#include "device/device.h"
#include "optimizer/schedule.h"
#include "step/step.h"

namespace trainer {

struct StepReport {
  int64_t step = 0;
  double loss = 0;
  double grad_norm = 0;  // before clipping
  double learning_rate = 0;
  double milliseconds = 0;
  bool skipped = false;  // the gradient was not finite, so the weights were left as they were
};

// Runs the schedule's steps. The host reads and queues each step while the device runs the one
// before, and only then waits for that one's result, so the device is never idle.
class TrainingLoop {
 public:
  TrainingLoop(Device& device, Stream& stream, TrainingStep& step, const StepSettings& settings,
               const Dataset& dataset)
      : device_(device), stream_(stream), step_(step), settings_(settings), dataset_(dataset) {}

  void run(const Schedule& schedule, const std::function<void(const StepReport&)>& on_step);

 private:
  struct InFlight;

  void enqueue(InFlight& slot, int64_t step, double learning_rate);
  [[nodiscard]] StepReport await(const InFlight& slot) const;

  Device& device_;
  Stream& stream_;
  TrainingStep& step_;
  const StepSettings& settings_;
  const Dataset& dataset_;
};

}  // namespace trainer
