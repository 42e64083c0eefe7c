#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>

#include "device/profile.h"
#include "distributed/stop_signal.h"
#include "run/divergence.h"
#include "run/job.h"

namespace trainer {

struct StepReport {
  int64_t step = 0;
  double loss = 0;       // NaN if there is no target
  double grad_norm = 0;  // before clipping
  double learning_rate = 0;
  double milliseconds = 0;
  bool skipped = false;  // the gradient was not finite, so the weights were left as they were
  int64_t tokens = 0;    // on all ranks, without padding
  int64_t targets = 0;   // of those, how many the loss is the mean over
  double epoch = 0;      // passes over the data so far; NaN for random tokens
  std::optional<double> validation_loss{};          // after the update
  std::optional<double> initial_validation_loss{};  // before it, for step 1 alone
};

// Runs the schedule's steps. The host queues each step while the device runs the previous step's
// update, so the device is never idle, yet a stop has to wait only for the current step.
class TrainingLoop : Immovable {
 public:
  TrainingLoop(const Job& job, Team& team, Stream& stream, Executor& executor, TrainingStep& step);
  ~TrainingLoop();

  // Returns with the device idle, after the job's last step, a request to stop, or divergence. All
  // ranks end after the same step. Calls `save`, with the device idle, when a checkpoint is due and
  // the run is not about to end. After a step that validates, `on_step` may return true to make one
  // due.
  RunPosition run(const RunPosition& start, const std::function<bool(const StepReport&)>& on_step,
                  const std::function<void(const RunPosition&)>& save);

  // Of the last step, with --profile.
  [[nodiscard]] const std::optional<Profile>& profile() const { return profile_; }
  [[nodiscard]] bool too_many_bad_steps() const { return watch_.too_many_bad_steps(); }
  // Judges the weights by their norm, and by their loss on the latest batch whose loss was normal.
  // It runs a forward pass, and the device must be idle. Every rank must call it.
  Health check_weights();

 private:
  struct InFlight;

  InFlight& slot_of(int64_t step);
  void enqueue(int64_t step);
  StepReport await(int64_t step);
  std::optional<double> validation_loss();
  double weight_norm();

  const Job& job_;
  Team& team_;
  Device& device_;
  Stream& stream_;
  Executor& executor_;
  TrainingStep& step_;
  const StepSettings& settings_;
  Allocation request_memory_;
  Requests& own_requests_;
  Requests& all_requests_;
  StopMirror stop_mirror_;
  std::unique_ptr<Event> requests_known_;
  // The current step and the next two. The next step's data is read before a step is queued, so
  // that if the read fails, that step can carry the request to stop.
  std::array<std::unique_ptr<InFlight>, 3> slots_;
  std::unique_ptr<InFlight> last_ordinary_;
  DivergenceWatch watch_;
  std::optional<Profile> profile_;
};

}  // namespace trainer
