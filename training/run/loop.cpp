#include "run/loop.h"

#include <cmath>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "device/trace.h"
#include "distributed/watchdog.h"
#include "step/staging.h"

namespace trainer {
namespace {

// Says when to save so that no more than an interval passes without one.
class SaveClock {
 public:
  explicit SaveClock(double seconds) : interval_(seconds) {}

  // Asked as each step starts: whether the end of the step after it would be too late.
  bool due() {
    const Seconds step = now() - std::exchange(last_asked_, now());
    return interval_.count() > 0 && now() + 2 * step >= last_saved_ + interval_;
  }

  void restart() { last_saved_ = last_asked_ = now(); }

 private:
  Seconds interval_;
  Moment last_saved_ = now();
  Moment last_asked_ = now();
};

}  // namespace

// The host's side of a step that the device may still be running.
struct TrainingLoop::InFlight {
  Staging staging;
  std::unique_ptr<Event> started;
  std::unique_ptr<Event> finished;
  double learning_rate = 0;
};

TrainingLoop::TrainingLoop(Device& device, Stream& stream, TrainingStep& step,
                           const StepSettings& settings, const Dataset& dataset)
    : stream_(stream),
      step_(step),
      settings_(settings),
      request_memory_(device.allocate_pinned(2 * sizeof(Requests))),
      own_requests_(*new (request_memory_.get()) Requests()),
      all_requests_(*new (&own_requests_ + 1) Requests()),
      stop_mirror_(own_requests_.stop),
      requests_known_(device.make_event()),
      watch_(settings.model.vocab) {
  const auto make_slot = [&] {
    return std::make_unique<InFlight>(
        InFlight{Staging(device, settings, settings.batch, step.attention(), dataset),
                 device.make_event(), device.make_event()});
  };
  for (auto& slot : slots_) slot = make_slot();
  last_ordinary_ = make_slot();
}

TrainingLoop::~TrainingLoop() = default;

TrainingLoop::InFlight& TrainingLoop::slot_of(int64_t step) {
  return *slots_[step % slots_.size()];
}

RunPosition TrainingLoop::run(const Schedule& schedule, const LoopControl& control) {
  const auto after = [&](int64_t step) {
    const int64_t step_sequences = settings_.ranks * settings_.batch.step_sequences();
    return RunPosition{step,
                       control.start.sequences + (step - control.start.step) * step_sequences};
  };
  const auto read = [&](int64_t step) {
    if (step <= control.last_step) slot_of(step).staging.read(after(step - 1).sequences);
  };
  const auto validates = [&](int64_t step) {
    return control.validate_every > 0 &&
           (step % control.validate_every == 0 || step == schedule.steps);
  };
  int64_t step = control.start.step;
  int64_t reported = step;
  read(step + 1);
  read(step + 2);
  watch_.start(weight_norm());
  // All ranks see it turn true at the same point.
  bool stopping = control.any_rank_stops();
  const auto report_through = [&](int64_t last) {
    while (reported < last) {
      control.on_wait(++reported);
      StepReport report = await(reported);
      stopping |= control.stops_if_diverged && watch_.diverged();
      if (validates(reported) && !stopping)
        report.validation_loss = control.validate(own_requests_);
      control.on_step(report);
    }
  };

  SaveClock clock(control.save_seconds);
  while (!stopping && step < control.last_step) {
    // On the CPU, queueing a step is doing it.
    control.on_wait(++step);
    control.before_step(step);
    own_requests_.save = clock.due() ? 1 : 0;
    enqueue(step, schedule.learning_rate(step));
    report_through(step - 1);
    read(step + 2);

    control.on_wait(step);
    requests_known_->synchronize();
    stopping |= all_requests_.stop > 0;
    const bool saves =
        all_requests_.save > 0 || (control.save_every > 0 && step % control.save_every == 0);
    const bool pauses = saves || validates(step) || settings_.backend == STEPFUSE_BACKEND_CPU;
    if (pauses) report_through(step);
    if (saves && !stopping && step < control.last_step) {
      control.save(after(step));
      clock.restart();
      stopping |= watch_.diverged();
    }
    if (pauses || settings_.ranks == 1) stopping |= control.any_rank_stops();
  }
  report_through(step);
  stream_.synchronize();
  return after(step);
}

void TrainingLoop::enqueue(int64_t step, double learning_rate) {
  const TraceRange range(formatted("step {}", step));
  InFlight& slot = slot_of(step);
  slot.learning_rate = learning_rate;
  stream_.record(*slot.started);
  step_.run(step, slot.staging.batch(), learning_rate, &own_requests_, [&](const Tensor& summed) {
    stream_.copy(&all_requests_, summed.data, sizeof all_requests_);
    stream_.record(*requests_known_);
  });
  slot.staging.fetch_result(stream_, step_);
  stream_.record(*slot.finished);
}

StepReport TrainingLoop::await(int64_t step) {
  const InFlight& slot = slot_of(step);
  slot.finished->synchronize();
  const StepResult& result = slot.staging.result();
  const Batch& batch = slot.staging.batch();
  const StepReport report{
      .step = step,
      .loss = batch.kept_targets > 0 ? result.loss : std::numeric_limits<double>::quiet_NaN(),
      .grad_norm = result.grad_norm,
      .learning_rate = slot.learning_rate,
      .milliseconds = slot.finished->milliseconds_since(*slot.started),
      .skipped = result.skipped != 0,
      .tokens = batch.tokens,
      .targets = batch.kept_targets};
  if ((report.targets > 0 || report.skipped) && watch_.add(report.loss, report.skipped)) {
    std::swap(slots_[step % slots_.size()], last_ordinary_);
  }
  return report;
}

double TrainingLoop::weight_norm() {
  const Tensor sums = step_.sum_squared_weights(&own_requests_);
  std::vector<float> values(sums.shape[0]);
  stream_.copy(values.data(), sums.data, sums.bytes());
  stream_.synchronize();
  return std::sqrt(std::accumulate(values.begin(), values.end(), 0.0));
}

Health TrainingLoop::check_weights() {
  Staging& staging = last_ordinary_->staging;
  const int64_t targets = staging.batch().kept_targets;
  if (targets == 0) return watch_.last_step_was_bad() ? Health::kNotFinite : Health::kSound;
  double sum = 0;
  for (int64_t micro_batch = 0; micro_batch < settings_.batch.micro_batches; ++micro_batch) {
    step_.evaluate(staging.batch(), micro_batch, &own_requests_);
    staging.fetch_result(stream_, step_);
    stream_.synchronize();
    sum += staging.result().loss;
  }
  return watch_.judge(sum / static_cast<double>(targets), weight_norm());
}

}  // namespace trainer
