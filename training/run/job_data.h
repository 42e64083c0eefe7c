// A job's data, and what follows from its size.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "cli/options.h"
#include "data/dataset.h"
#include "run/loop.h"
#include "run/model_source.h"

namespace trainer {

// The part of a file that a job trains or validates on.
struct DataPart {
  std::shared_ptr<const Corpus> corpus;  // null if there is none
  Split split = Split::kTraining;
  DocumentSurvey survey{};
};

struct JobData {
  DataPart training_part{};
  DataPart validation_part{};
  std::unique_ptr<Dataset> training{};
  std::unique_ptr<Dataset> validation{};  // null if there is to be none
  int64_t validation_sequences = 0;

  // Reads the files through. The datasets wait for open_datasets, since they need the --seq-len.
  static JobData read(const Options& options, const std::function<void()>& on_progress);
  void open_datasets(const Options& options, int64_t vocab);

  [[nodiscard]] std::vector<const DataPart*> parts() const;
  [[nodiscard]] bool has_documents() const;
  // The special tokens that end the training chats and texts.
  [[nodiscard]] std::set<int64_t> stop_tokens(const TokenizerFiles& tokenizer) const;
  // Those of both datasets, if either is packed.
  [[nodiscard]] std::optional<DocumentBounds> document_bounds(int64_t seq_len) const;
  // 0 for never.
  [[nodiscard]] int64_t validation_interval(const Options& options) const;
};

}  // namespace trainer
