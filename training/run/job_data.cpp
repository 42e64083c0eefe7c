#include "run/job_data.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace trainer {
namespace {

// With fewer, AdamW's moments and the warm-up have no time to act.
constexpr double kEnoughSteps = 30;
// With more, the model would only memorise the data.
constexpr double kMostDefaultEpochs = 10;
constexpr int64_t kShortestDefaultSeqLen = 64;

double epochs_of(const Options& options) {
  return options.epochs.value_or(options.model_is_preset ? 1 : 3);
}

DataPart part_of(std::shared_ptr<const Corpus> corpus, Split split) {
  DataPart part{std::move(corpus), split};
  if (part.corpus->documents() != nullptr) {
    part.survey = part.corpus->survey(documents_of(*part.corpus, split));
  }
  return part;
}

}  // namespace

JobData JobData::read(const Options& options, const std::function<void()>& on_progress) {
  const auto read_file = [&](const Path& path) {
    return std::make_shared<const Corpus>(path, on_progress);
  };
  JobData data;
  if (!options.data.empty())
    data.training_part = part_of(read_file(options.data), Split::kTraining);
  if (options.validate_every == 0) return data;
  if (!options.validation_data.empty()) {
    data.validation_part = part_of(read_file(options.validation_data), Split::kAll);
  } else if (!options.data.empty()) {
    data.validation_part = part_of(data.training_part.corpus, Split::kValidation);
  }
  return data;
}

void JobData::open_datasets(const Options& options, int64_t vocab) {
  const auto open = [&](const DataPart& part, const Order& order) {
    return open_dataset(*part.corpus, options.batch.seq_len, order, part.split);
  };
  const auto seed = static_cast<uint64_t>(options.seed);
  training = training_part.corpus ? open(training_part, {!options.no_shuffle, seed})
                                  : random_dataset(vocab, seed);
  if (options.validate_every == 0) return;

  if (validation_part.corpus) validation = open(validation_part, {});
  if (validation) {
    const int64_t all = validation->sequences().value();
    validation_sequences = std::min(all, options.validation_sequences.value_or(all));
  } else if (options.validate_every || options.validation_sequences) {
    throw UsageError("{} needs --validation-data, or a --data file with validation documents",
                     options.validate_every ? "--validate-every" : "--validation-sequences");
  }
}

std::vector<const DataPart*> JobData::parts() const {
  std::vector<const DataPart*> parts;
  for (const DataPart* part : {&training_part, &validation_part}) {
    if (part->corpus) parts.push_back(part);
  }
  return parts;
}

bool JobData::has_documents() const {
  return training_part.survey.inputs > 0 || validation_part.survey.inputs > 0;
}

// Only the commonest of each kind, since a truncated reply may end with any token.
std::set<int64_t> JobData::stop_tokens(const TokenizerFiles& tokenizer) const {
  std::set<int64_t> tokens;
  for (auto endings : {training_part.survey.chat_endings, training_part.survey.text_endings}) {
    std::erase_if(endings, [&](const auto& ending) { return !tokenizer.is_special(ending.first); });
    const auto commonest = std::max_element(endings.begin(), endings.end(),
                                            [](auto& a, auto& b) { return a.second < b.second; });
    if (commonest != endings.end()) tokens.insert(commonest->first);
  }
  return tokens;
}

std::optional<DocumentBounds> JobData::document_bounds(int64_t seq_len) const {
  const auto first = training->document_bounds();
  const auto second = validation ? validation->document_bounds() : first;
  if (!first && !second) return {};
  const DocumentBounds unbroken{.per_sequence = 1, .longest = seq_len};
  const DocumentBounds a = first.value_or(unbroken);
  const DocumentBounds b = second.value_or(unbroken);
  return DocumentBounds{std::max(a.per_sequence, b.per_sequence), std::max(a.longest, b.longest)};
}

std::string JobData::validation_identity() const {
  return formatted("{} sequences of {}", validation_sequences, validation_part.corpus->identity());
}

int64_t JobData::validation_interval(const Options& options) const {
  if (!validation) return 0;
  return options.validate_every.value_or(std::max<int64_t>(options.schedule.steps / 10, 1));
}

int64_t JobData::choose_seq_len(const Options& options, int ranks) const {
  const DocumentSurvey& survey = training_part.survey;
  int64_t seq_len = options.batch.seq_len;
  if (survey.inputs == 0 || options.gave("--seq-len") || options.gave("--steps")) return seq_len;
  const int64_t least =
      std::max({kShortestDefaultSeqLen, survey.longest, validation_part.survey.longest});
  const double tokens_per_row = epochs_of(options) * static_cast<double>(survey.inputs) /
                                static_cast<double>(ranks * options.batch.step_sequences());
  while (seq_len / 2 >= least && tokens_per_row < kEnoughSteps * static_cast<double>(seq_len)) {
    seq_len /= 2;
  }
  return seq_len;
}

int64_t JobData::choose_steps(const Options& options, const RunPosition& start, int ranks) const {
  // So that 0.1 of 30 sequences is 3, though in binary it is a little more.
  constexpr double kRounding = 1 - 1e-14;
  const auto epoch = static_cast<double>(training->sequences().value());
  const auto step = static_cast<double>(ranks * options.batch.step_sequences());
  const double sequences = std::ceil(epochs_of(options) * epoch * kRounding);
  double further = std::ceil((sequences - static_cast<double>(start.sequences)) / step);
  if (!options.epochs) {
    const double most = std::floor(kMostDefaultEpochs * std::max(epoch / step, 1.0));
    further = std::max(further, std::min(kEnoughSteps, most));
  }
  if (further > kMaxSteps) {
    throw UsageError("--epochs {} makes {} steps; the most is {}", epochs_of(options), further,
                     kMaxSteps);
  }
  return start.step + static_cast<int64_t>(further);
}

}  // namespace trainer
