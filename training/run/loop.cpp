#include "run/loop.h"

#include <cmath>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "checkpoint/together.h"
#include "device/trace.h"
#include "distributed/watchdog.h"
#include "step/staging.h"

namespace trainer {
namespace {

// Says when to save so that no more than an interval passes without one.
class SaveClock {
 public:
  explicit SaveClock(double seconds) : interval_(seconds) {}

  // Call it as each step starts. True if waiting for one more step would exceed the interval.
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

TrainingLoop::TrainingLoop(const Job& job, Team& team, Stream& stream, Executor& executor,
                           TrainingStep& step)
    : job_(job),
      team_(team),
      device_(*job.target.device),
      stream_(stream),
      executor_(executor),
      step_(step),
      settings_(job.settings),
      request_memory_(device_.allocate_pinned(2 * sizeof(Requests))),
      own_requests_(*new (request_memory_.get()) Requests()),
      all_requests_(*new (&own_requests_ + 1) Requests()),
      stop_mirror_(own_requests_.stop),
      requests_known_(device_.make_event()),
      watch_(settings_.model.vocab) {
  const auto make_slot = [&] {
    return std::make_unique<InFlight>(
        InFlight{Staging(device_, settings_, settings_.batch, *job.data.training),
                 device_.make_event(), device_.make_event()});
  };
  for (auto& slot : slots_) slot = make_slot();
  last_ordinary_ = make_slot();
}

TrainingLoop::~TrainingLoop() = default;

TrainingLoop::InFlight& TrainingLoop::slot_of(int64_t step) {
  return *slots_[step % slots_.size()];
}

RunPosition TrainingLoop::run(const RunPosition& start,
                              const std::function<bool(const StepReport&)>& on_step,
                              const std::function<void(const RunPosition&)>& save) {
  const Options& options = job_.options;
  const int64_t last_step = options.last_step();
  const int64_t validate_every = job_.data.validation_interval(options);
  const bool checkpoints = job_.output && options.keep_checkpoints > 0;
  const int64_t save_every = checkpoints ? options.save_every : 0;
  const auto renew_deadline = [&](int64_t step) { team_.begin(formatted("step {}", step)); };
  const auto after = [&](int64_t step) {
    const int64_t step_sequences = settings_.ranks * settings_.batch.step_sequences();
    return RunPosition{step, start.sequences + (step - start.step) * step_sequences};
  };
  const auto read = [&](int64_t step) {
    if (step <= last_step) slot_of(step).staging.read(after(step - 1).sequences);
  };
  const auto validates = [&](int64_t step) {
    return validate_every > 0 && (step % validate_every == 0 || step == options.schedule.steps);
  };
  int64_t step = start.step;
  int64_t reported = step;
  renew_deadline(step + 1);
  read(step + 1);
  read(step + 2);
  watch_.start(weight_norm());
  std::optional<double> initial_loss;
  if (step == 0 && last_step > 0 && validate_every > 0) initial_loss = validation_loss();
  const std::optional<int64_t> epoch_sequences = job_.data.training->sequences();
  std::optional<int64_t> wanted_save;
  // All ranks see it turn true at the same point.
  bool stopping = on_any_rank(team_, stop_requested());
  const auto report_through = [&](int64_t last) {
    while (reported < last) {
      renew_deadline(++reported);
      StepReport report = await(reported);
      stopping |= !options.projected_ranks && watch_.diverged();
      if (validates(reported) && !stopping) report.validation_loss = validation_loss();
      report.initial_validation_loss = std::exchange(initial_loss, std::nullopt);
      report.epoch = epoch_sequences ? static_cast<double>(after(reported).sequences) /
                                           static_cast<double>(*epoch_sequences)
                                     : std::numeric_limits<double>::quiet_NaN();
      if (on_step(report)) wanted_save = reported;
    }
  };

  SaveClock clock(checkpoints ? 60 * options.save_minutes : 0);
  while (!stopping && step < last_step) {
    // Before the step is queued, since on the CPU that already runs it.
    renew_deadline(++step);
    own_requests_.save = clock.due() ? 1 : 0;
    enqueue(step);
    report_through(step - 1);
    read(step + 2);

    renew_deadline(step);
    requests_known_->synchronize();
    stopping |= all_requests_.stop > 0;
    const bool saves = all_requests_.save > 0 || (save_every > 0 && step % save_every == 0);
    const bool pauses = saves || validates(step) || settings_.backend == STEPFUSE_BACKEND_CPU;
    if (pauses) report_through(step);
    if ((saves || wanted_save == step) && !stopping && step < last_step) {
      save(after(step));
      clock.restart();
      stopping |= watch_.diverged();
    }
    if (pauses || settings_.ranks == 1) stopping |= on_any_rank(team_, stop_requested());
  }
  report_through(step);
  stream_.synchronize();
  return after(step);
}

void TrainingLoop::enqueue(int64_t step) {
  if (job_.options.profile && step == job_.options.last_step()) {
    executor_.profile_into(&profile_.emplace(device_, stream_));
  }
  const TraceRange range(formatted("step {}", step));
  InFlight& slot = slot_of(step);
  slot.learning_rate = job_.options.schedule.learning_rate(step);
  stream_.record(*slot.started);
  step_.run(step, slot.staging.batch(), slot.learning_rate, &own_requests_,
            [&](const Tensor& summed) {
              stream_.copy(&all_requests_, summed.data, sizeof all_requests_);
              stream_.record(*requests_known_);
            });
  slot.staging.fetch_result(stream_, step_);
  stream_.record(*slot.finished);
  executor_.profile_into(nullptr);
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

// The mean over all ranks' targets, or NaN if there is none. Empty if a stop request cut it short.
std::optional<double> TrainingLoop::validation_loss() {
  const BatchShape shape{settings_.batch.seq_len, settings_.batch.batch_size};
  const int64_t sequences = job_.data.validation_sequences;
  Staging staging(device_, settings_, shape, *job_.data.validation);
  double sum = 0;
  int64_t targets = 0;
  for (int64_t first = 0; first < sequences; first += settings_.ranks * shape.batch_size) {
    team_.begin("validation");
    step_.evaluate(staging.read(first, sequences), /*micro_batch=*/0, &own_requests_);
    staging.fetch_result(stream_, step_);
    stream_.synchronize();
    if (staging.result().requests.stop > 0) return std::nullopt;
    sum += staging.result().loss;
    targets += staging.batch().kept_targets;
  }
  return sum / static_cast<double>(targets);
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
