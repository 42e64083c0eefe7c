#include "step/loop.h"

#include <algorithm>
#include <array>
#include <vector>

#include "device/trace.h"

namespace trainer {
namespace {

// Among a step's tokens on all ranks, so that each of them reports the same.
int64_t largest_token(const Dataset& dataset, const StepSettings& settings,
                      int64_t first_sequence) {
  std::vector<int64_t> tokens(2 * settings.batch.seq_len);
  const std::span all(tokens);
  int64_t largest = 0;
  for (int64_t row = 0; row < settings.ranks * settings.batch.step_sequences(); ++row) {
    dataset.read(first_sequence + row, all.first(all.size() / 2), all.last(all.size() / 2));
    largest = std::max(largest, *std::max_element(tokens.begin(), tokens.end()));
  }
  return largest;
}

}  // namespace

// The host's side of a step that the device may still be running.
struct TrainingLoop::InFlight {
  InFlight(Device& device, size_t tokens)
      : token_memory(device.allocate_pinned(2 * tokens * sizeof(int64_t))),
        result_memory(device.allocate_pinned(sizeof(StepResult))),
        started(device.make_event()),
        finished(device.make_event()) {
    const std::span all(static_cast<int64_t*>(token_memory.get()), 2 * tokens);
    batch.inputs = all.first(tokens);
    batch.targets = all.last(tokens);
  }

  [[nodiscard]] const StepResult& result() const {
    return *static_cast<const StepResult*>(result_memory.get());
  }

  Allocation token_memory;
  Allocation result_memory;
  std::unique_ptr<Event> started;
  std::unique_ptr<Event> finished;
  Batch batch;
  int64_t step = 0;
  int64_t first_sequence = 0;
  double learning_rate = 0;
};

RunPosition TrainingLoop::run(const Schedule& schedule, const LoopControl& control) {
  const size_t tokens = settings_.batch.step_tokens();
  std::array<InFlight, 2> slots{InFlight(device_, tokens), InFlight(device_, tokens)};
  RunPosition queued = control.start;
  int64_t reported = queued.step;
  // It comes from summed results alone, so all ranks see it at the same point.
  bool stopping = false;
  const auto report_through = [&](int64_t step) {
    while (reported < step) {
      const InFlight& slot = slots[++reported % 2];
      control.on_wait(reported);
      control.on_step(await(slot));
      if (slot.result().stop_requests > 0) stopping = true;
    }
  };
  const auto goes_on = [&] { return !stopping && queued.step < control.last_step; };

  while (goes_on()) {
    const int64_t step = queued.step + 1;
    // On the CPU, queueing a step is doing it.
    control.on_wait(step);
    control.before_step(step);
    enqueue(slots[step % 2], queued, schedule.learning_rate(step), control.stop_requested());
    queued = {step, queued.sequences + settings_.ranks * settings_.batch.step_sequences()};
    const bool saves = control.save_every > 0 && step % control.save_every == 0;
    report_through(saves ? step : step - 1);
    if (saves && goes_on()) control.save(queued);
  }
  report_through(queued.step);
  stream_.synchronize();
  return queued;
}

void TrainingLoop::enqueue(InFlight& slot, const RunPosition& before, double learning_rate,
                           bool request_stop) {
  slot.step = before.step + 1;
  const TraceRange range(formatted("step {}", slot.step));
  slot.first_sequence = before.sequences;
  slot.learning_rate = learning_rate;
  slot.batch.read(dataset_, settings_.batch,
                  {before.sequences, settings_.rank, settings_.ranks, settings_.ignored_token});
  stream_.record(*slot.started);
  step_.run(slot.step, slot.batch, learning_rate, request_stop);
  stream_.copy(slot.result_memory.get(), step_.result().data, sizeof(StepResult));
  stream_.record(*slot.finished);
}

StepReport TrainingLoop::await(const InFlight& slot) const {
  slot.finished->synchronize();
  const StepResult& result = slot.result();
  if (result.invalid_tokens > 0) {
    fail(
        "step {}: the data holds token {}, beyond the model's vocabulary of {}; was it made with "
        "another tokenizer?",
        slot.step, largest_token(dataset_, settings_, slot.first_sequence), settings_.model.vocab);
  }
  return {.step = slot.step,
          .loss = result.loss,
          .grad_norm = result.grad_norm,
          .learning_rate = slot.learning_rate,
          .milliseconds = slot.finished->milliseconds_since(*slot.started),
          .skipped = result.skipped != 0};
}

}  // namespace trainer
