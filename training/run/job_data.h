// A job's data, and what follows from its size.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "data/dataset.h"
#include "run/model_source.h"
#include "run/options.h"

namespace trainer {

// How far a run has come.
struct RunPosition {
  int64_t step = 0;       // the last one taken
  int64_t sequences = 0;  // read so far, by all ranks
};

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

  // Reads and checks the files. The datasets are opened later, once --seq-len is known.
  static JobData read(const Options& options, const std::function<void()>& on_progress);
  void open_datasets(const Options& options, int64_t vocab);

  [[nodiscard]] std::vector<const DataPart*> parts() const;
  [[nodiscard]] bool has_documents() const;
  // The special tokens that end the training chats and texts.
  [[nodiscard]] std::set<int64_t> stop_tokens(const TokenizerFiles& tokenizer) const;
  // Those of both datasets, if either is packed.
  [[nodiscard]] std::optional<DocumentBounds> document_bounds(int64_t seq_len) const;
  // The default --seq-len, or a shorter one if the data is too small to make enough steps of it.
  [[nodiscard]] int64_t choose_seq_len(const Options& options, int ranks) const;
  // The first step by which a run that is at `start` has made --epochs passes. Without --epochs,
  // enough steps for a few passes and for the optimizer to take effect.
  [[nodiscard]] int64_t choose_steps(const Options& options, const RunPosition& start,
                                     int ranks) const;
  // Tells apart validation losses that cannot be compared.
  [[nodiscard]] std::string validation_identity() const;
  // 0 for never.
  [[nodiscard]] int64_t validation_interval(const Options& options) const;
};

}  // namespace trainer
