#include "run/run_length.h"

#include <algorithm>
#include <cmath>

namespace trainer {
namespace {

// With fewer, AdamW's moments and the warm-up have no time to act.
constexpr double kEnoughSteps = 30;
// More would only teach the data by heart.
constexpr double kMostDefaultEpochs = 10;
constexpr int64_t kShortestDefaultSeqLen = 64;

double epochs_of(const Options& options) {
  return options.epochs.value_or(options.model_is_preset ? 1 : 3);
}

}  // namespace

int64_t seq_len_for(const JobData& data, const Options& options, int ranks) {
  const DocumentSurvey& survey = data.training_part.survey;
  int64_t seq_len = options.batch.seq_len;
  if (survey.places == 0 || options.gave("--seq-len") || options.gave("--steps")) return seq_len;
  const int64_t least =
      std::max({kShortestDefaultSeqLen, survey.longest, data.validation_part.survey.longest});
  const double places_a_row = epochs_of(options) * static_cast<double>(survey.places) /
                              static_cast<double>(ranks * options.batch.step_sequences());
  while (seq_len / 2 >= least && places_a_row < kEnoughSteps * static_cast<double>(seq_len)) {
    seq_len /= 2;
  }
  return seq_len;
}

int64_t steps_for(const Dataset& training, const Options& options, const RunPosition& start,
                  int ranks) {
  // So that 0.1 of 30 sequences is 3, though in binary it is a little more.
  constexpr double kRounding = 1 - 1e-14;
  const auto epoch = static_cast<double>(training.sequences().value());
  const auto step = static_cast<double>(ranks * options.batch.step_sequences());
  const double sequences = std::ceil(epochs_of(options) * epoch * kRounding);
  double further = std::ceil((sequences - static_cast<double>(start.sequences)) / step);
  if (!options.epochs) {
    const double most = std::floor(kMostDefaultEpochs * std::max(epoch / step, 1.0));
    further = std::max(further, std::min(kEnoughSteps, most));
  }
  if (further > kMaxSteps) {
    throw UsageError(formatted("--epochs {} makes {} steps; the most is {}", epochs_of(options),
                               further, kMaxSteps));
  }
  return start.step + static_cast<int64_t>(further);
}

}  // namespace trainer
