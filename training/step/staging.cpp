#include "step/staging.h"

#include <algorithm>

#include "distributed/stop_signal.h"

namespace trainer {
namespace {

// Inputs, targets, positions and offsets.
size_t value_count(const BatchShape& shape, const StepSettings& settings) {
  return 3 * shape.step_tokens() + shape.micro_batches * settings.offset_count();
}

}  // namespace

Staging::Staging(Device& device, const StepSettings& settings, const BatchShape& shape,
                 const Dataset& dataset)
    : shape_(shape),
      vocab_(settings.model.vocab),
      longest_document_(settings.documents ? settings.documents->longest : shape.seq_len),
      dataset_(dataset),
      source_{0, settings.rank, settings.ranks, settings.ignored_token},
      batch_memory_(device.allocate_pinned(value_count(shape, settings) * sizeof(int64_t))),
      result_memory_(device.allocate_pinned(sizeof(StepResult))) {
  const size_t tokens = shape.step_tokens();
  const std::span all(static_cast<int64_t*>(batch_memory_.get()), value_count(shape, settings));
  batch_ = {.inputs = all.first(tokens),
            .targets = all.subspan(tokens, tokens),
            .positions = all.subspan(2 * tokens, tokens),
            .offsets = all.subspan(3 * tokens)};
}

const Batch& Staging::read(int64_t first_sequence, int64_t end_sequence) {
  source_.first_sequence = first_sequence;
  source_.end_sequence = end_sequence;
  const bool succeeded = stop_on_fault([&] {
    batch_.read(dataset_, shape_, source_);
    check_tokens();
  });
  if (!succeeded) fill_with_padding();
  batch_.write_offsets(shape_);
  return batch_;
}

void Staging::fetch_result(Stream& stream, const TrainingStep& step) {
  stream.copy(result_memory_.get(), step.result().data, sizeof(StepResult));
}

const StepResult& Staging::result() const {
  return *static_cast<const StepResult*>(result_memory_.get());
}

// Start-up only samples the largest files.
void Staging::check_tokens() const {
  for (const std::span<int64_t> tokens : {batch_.inputs, batch_.targets}) {
    const int64_t largest = *std::max_element(tokens.begin(), tokens.end());
    if (largest >= vocab_) refuse_token("the data", largest, vocab_);
  }
}

void Staging::fill_with_padding() {
  for (int64_t token = 0; token < shape_.step_tokens(); ++token) {
    batch_.inputs[token] = 0;
    batch_.targets[token] = kIgnoredTarget;
    batch_.positions[token] = token % shape_.seq_len % longest_document_;
  }
  batch_.kept_targets = batch_.tokens = 0;
}

}  // namespace trainer
