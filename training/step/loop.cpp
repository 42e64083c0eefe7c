#include "step/loop.h"

#include <algorithm>
#include <array>

namespace trainer {
namespace {

int64_t largest_token(const Batch& batch) {
  return std::max(*std::max_element(batch.inputs.begin(), batch.inputs.end()),
                  *std::max_element(batch.targets.begin(), batch.targets.end()));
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

  Allocation token_memory;
  Allocation result_memory;
  std::unique_ptr<Event> started;
  std::unique_ptr<Event> finished;
  Batch batch;
  int64_t step = 0;
  double learning_rate = 0;
};

void TrainingLoop::run(const Schedule& schedule,
                       const std::function<void(const StepReport&)>& on_step) {
  const size_t tokens = settings_.batch.step_tokens();
  std::array<InFlight, 2> slots{InFlight(device_, tokens), InFlight(device_, tokens)};
  for (int64_t step = 1; step <= schedule.steps + 1; ++step) {
    if (step <= schedule.steps) enqueue(slots[step % 2], step, schedule.learning_rate(step));
    if (step > 1) on_step(await(slots[(step - 1) % 2]));
  }
}

void TrainingLoop::enqueue(InFlight& slot, int64_t step, double learning_rate) {
  slot.step = step;
  slot.learning_rate = learning_rate;
  slot.batch.read(dataset_, settings_.batch, step);
  stream_.record(*slot.started);
  step_.run(step, slot.batch, learning_rate);
  stream_.copy(slot.result_memory.get(), step_.result().data, sizeof(StepResult));
  stream_.record(*slot.finished);
}

StepReport TrainingLoop::await(const InFlight& slot) const {
  slot.finished->synchronize();
  const StepResult& result = *static_cast<const StepResult*>(slot.result_memory.get());
  if (result.invalid_tokens > 0) {
    fail(
        "step {}: the data holds token {}, beyond the model's vocabulary of {}; was it made with "
        "another tokenizer?",
        slot.step, largest_token(slot.batch), settings_.model.vocab);
  }
  return {.step = slot.step,
          .loss = result.loss,
          .grad_norm = result.grad_norm,
          .learning_rate = slot.learning_rate,
          .milliseconds = slot.finished->milliseconds_since(*slot.started),
          .skipped = result.skipped != 0};
}

}  // namespace trainer
