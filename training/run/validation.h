#pragma once

#include <functional>
#include <optional>

#include "step/staging.h"

namespace trainer {

// The loss on data that is not trained on.
class Validation {
 public:
  // Takes the dataset's first `sequences`.
  Validation(Device& device, Stream& stream, TrainingStep& step, const StepSettings& settings,
             const Dataset& dataset, int64_t sequences);

  // The mean over all ranks' targets that are not ignored, which is NaN if there is none. Nothing
  // if a request to stop cut it short. Every rank must call. It waits for each micro-batch, and
  // calls on_wait first.
  std::optional<double> mean_loss(const Requests& requests, const std::function<void()>& on_wait);

 private:
  Stream& stream_;
  TrainingStep& step_;
  Staging staging_;
  int64_t sequences_;
  int64_t sequences_at_once_;
};

}  // namespace trainer
