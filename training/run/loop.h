#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>

#include "data/dataset.h"
#include "device/device.h"
#include "distributed/stop_signal.h"
#include "optimizer/schedule.h"
#include "run/divergence.h"
#include "step/step.h"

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
  std::optional<double> validation_loss{};  // after the update
};

// How far a run has come.
struct RunPosition {
  int64_t step = 0;       // the last one taken
  int64_t sequences = 0;  // read so far, by all ranks
};

// All ranks must give the same numbers, and every function.
struct LoopControl {
  RunPosition start;
  int64_t last_step = 0;
  int64_t save_every = 0;      // 0 for never
  double save_seconds = 0;     // the same; the most time between two saves
  int64_t validate_every = 0;  // the same; the schedule's last step is validated too
  bool stops_if_diverged = true;
  // Called before the host waits for the given step.
  std::function<void(int64_t)> on_wait;
  std::function<void(const StepReport&)> on_step;
  // Called with the device idle when a save is due, unless the run is about to end.
  std::function<void(const RunPosition&)> save;
  // Called with the device idle. Returns the validation loss, unless a stop cut it short.
  std::function<std::optional<double>(const Requests&)> validate;
  // Whether any rank has been asked to stop. With several ranks, called with the device idle.
  std::function<bool()> any_rank_stops;
  // Called before the given step is queued.
  std::function<void(int64_t)> before_step;
};

// Runs the schedule's steps. The host queues each step while the device makes the update of the one
// before, so the device is never idle, and yet a stop costs only the step in hand.
class TrainingLoop : Immovable {
 public:
  TrainingLoop(Device& device, Stream& stream, TrainingStep& step, const StepSettings& settings,
               const Dataset& dataset);
  ~TrainingLoop();

  // Returns with the device idle: at last_step, or short of it after a request to stop or once the
  // run has diverged. All ranks end after the same step.
  RunPosition run(const Schedule& schedule, const LoopControl& control);

  [[nodiscard]] bool too_many_bad_steps() const { return watch_.too_many_bad_steps(); }
  // By their norm, and their loss on the latest batch that had an ordinary one. It costs a forward
  // pass, with the device idle. Every rank must call.
  Health check_weights();

 private:
  struct InFlight;

  InFlight& slot_of(int64_t step);
  void enqueue(int64_t step, double learning_rate);
  StepReport await(int64_t step);
  double weight_norm();

  Stream& stream_;
  TrainingStep& step_;
  const StepSettings& settings_;
  Allocation request_memory_;
  Requests& own_requests_;
  Requests& all_requests_;
  StopMirror stop_mirror_;
  std::unique_ptr<Event> requests_known_;
  // The step in hand and the two after it. A step can ask for a stop only if the data of the next
  // have been read before it is queued.
  std::array<std::unique_ptr<InFlight>, 3> slots_;
  std::unique_ptr<InFlight> last_ordinary_;
  DivergenceWatch watch_;
};

}  // namespace trainer
