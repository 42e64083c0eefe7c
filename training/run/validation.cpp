#include "run/validation.h"

namespace trainer {

Validation::Validation(Device& device, Stream& stream, TrainingStep& step,
                       const StepSettings& settings, const Dataset& dataset, int64_t sequences)
    : stream_(stream),
      step_(step),
      staging_(device, settings, {settings.batch.seq_len, settings.batch.batch_size},
               step.attention(), dataset),
      sequences_(sequences),
      sequences_at_once_(settings.ranks * settings.batch.batch_size) {}

std::optional<double> Validation::mean_loss(const Requests& requests,
                                            const std::function<void()>& on_wait) {
  double sum = 0;
  int64_t targets = 0;
  for (int64_t first = 0; first < sequences_; first += sequences_at_once_) {
    on_wait();
    step_.evaluate(staging_.read(first, sequences_), /*micro_batch=*/0, &requests);
    staging_.fetch_result(stream_, step_);
    stream_.synchronize();
    if (staging_.result().requests.stop > 0) return std::nullopt;
    sum += staging_.result().loss;
    targets += staging_.batch().kept_targets;
  }
  return sum / static_cast<double>(targets);
}

}  // namespace trainer
