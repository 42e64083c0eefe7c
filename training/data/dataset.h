#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "common/immovable.h"
#include "data/corpus.h"
#include "data/document_bounds.h"
#include "data/shuffle.h"

namespace trainer {

// A target that the loss ignores, like PyTorch's ignore_index.
constexpr int64_t kIgnoredTarget = -100;

// Each span has --seq-len elements.
struct Sequence {
  std::span<int64_t> inputs;
  std::span<int64_t> targets;
  std::span<int64_t> positions;  // within the document, so that a 0 starts one
};

// An endless series of sequences. Each is a pure function of the seed and its index, so the data
// that a step sees does not depend on how the step is cut into micro-batches, or on who reads it.
class Dataset : Immovable {
 public:
  virtual ~Dataset() = default;
  [[nodiscard]] virtual std::string description() const = 0;
  // The number in an epoch. Random data has no epochs.
  [[nodiscard]] virtual std::optional<int64_t> sequences() const { return {}; }
  // Given if sequences hold several documents.
  [[nodiscard]] virtual std::optional<DocumentBounds> document_bounds() const { return {}; }
  // Returns how many of the tokens are not padding.
  [[nodiscard]] virtual int64_t read(int64_t index, const Sequence& out) const = 0;
};

// Which documents to take of a file that has them. Any other file is all training data.
enum class Split : uint8_t { kTraining, kValidation, kAll };

// None, if the corpus has no documents.
Extent documents_of(const Corpus& corpus, Split split);

// Takes each of the corpus's sequences once an epoch. Null if it has no validation split to give.
// The corpus must outlive it.
std::unique_ptr<Dataset> open_dataset(const Corpus& corpus, int64_t seq_len,
                                      const Order& order = {}, Split split = Split::kTraining);

// Packs these of the corpus's documents, of which there is at least one, into sequences.
std::unique_ptr<Dataset> pack_documents(const Corpus& corpus, Extent documents, int64_t seq_len,
                                        const Order& order);

// `source` names the data.
[[noreturn]] void refuse_token(const std::string& source, int64_t token, int64_t vocab);

std::unique_ptr<Dataset> random_dataset(int64_t vocab, uint64_t seed);

}  // namespace trainer
