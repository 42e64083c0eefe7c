#include "run/job_data.h"

#include <algorithm>
#include <utility>

namespace trainer {
namespace {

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
  training = training_part.corpus ? open(training_part, {options.shuffle, seed})
                                  : random_dataset(vocab, seed);
  if (options.validate_every == 0) return;

  if (validation_part.corpus) validation = open(validation_part, {});
  if (validation) {
    const int64_t all = validation->sequences().value();
    validation_sequences = std::min(all, options.validation_sequences.value_or(all));
  } else if (options.validate_every || options.validation_sequences) {
    throw UsageError(
        formatted("{} needs --validation-data, or a --data file with validation documents",
                  options.validate_every ? "--validate-every" : "--validation-sequences"));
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
  return training_part.survey.places > 0 || validation_part.survey.places > 0;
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

int64_t JobData::validation_interval(const Options& options) const {
  if (!validation) return 0;
  return options.validate_every.value_or(std::max<int64_t>(options.schedule.steps / 10, 1));
}

}  // namespace trainer
