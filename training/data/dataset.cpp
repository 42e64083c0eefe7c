#include "data/dataset.h"

#include <numeric>

#include "common/error.h"
#include "common/hash.h"

namespace trainer {
namespace {

// Makes the sequence one document, and returns its length.
int64_t unbroken(const Sequence& sequence) {
  std::iota(sequence.positions.begin(), sequence.positions.end(), 0);
  return std::ssize(sequence.inputs);
}

class FileDataset final : public Dataset {
 public:
  FileDataset(const Corpus& corpus, int64_t seq_len, const Order& order)
      : source_(corpus.file()),
        file_(*corpus.tokens()),
        seq_len_(seq_len),
        sequences_((file_.size() - 1) / seq_len),
        order_(order) {
    if (sequences_ < 1) {
      fail("{} is too short: it has {} tokens, and one sequence of --seq-len {} takes {}",
           source_.path().string(), file_.size(), seq_len, seq_len + 1);
    }
  }

  [[nodiscard]] std::string description() const override {
    return formatted("{}: {} {}, {} sequences an epoch, {}", source_.path().string(), file_.size(),
                     file_.is_text() ? "bytes of text" : "tokens", sequences_,
                     order_.description());
  }

  [[nodiscard]] std::optional<int64_t> sequences() const override { return sequences_; }

  [[nodiscard]] int64_t read(int64_t index, const Sequence& out) const override {
    const int64_t first = order_.item(index, sequences_) * seq_len_;
    source_.read([&] {
      file_.read(first, out.inputs);
      file_.read(first + 1, out.targets);
    });
    return unbroken(out);
  }

 private:
  const DataFile& source_;
  const TokenFile& file_;
  int64_t seq_len_;
  int64_t sequences_;
  Order order_;
};

class RandomDataset final : public Dataset {
 public:
  RandomDataset(int64_t vocab, uint64_t seed)
      : vocab_(vocab), seed_(seed_for(Randomness::kData, seed)) {}

  [[nodiscard]] std::string description() const override {
    return "random tokens, since no --data was given: there is nothing to learn";
  }

  [[nodiscard]] int64_t read(int64_t index, const Sequence& out) const override {
    const uint64_t key = keyed_hash(seed_, index);
    for (size_t position = 0; position < out.inputs.size(); ++position) {
      out.inputs[position] = static_cast<int64_t>(keyed_hash(key, position) % vocab_);
      out.targets[position] = static_cast<int64_t>(keyed_hash(key, position + 1) % vocab_);
    }
    return unbroken(out);
  }

 private:
  uint64_t vocab_;
  uint64_t seed_;
};

}  // namespace

Extent documents_of(const Corpus& corpus, Split split) {
  const DocumentFile* const file = corpus.documents();
  if (file == nullptr) return {};
  if (split == Split::kAll) return file->all_documents();
  return split == Split::kTraining ? file->training_documents() : file->validation_documents();
}

std::unique_ptr<Dataset> open_dataset(const Corpus& corpus, int64_t seq_len, const Order& order,
                                      Split split) {
  const Extent documents = documents_of(corpus, split);
  if (documents.count > 0) return pack_documents(corpus, documents, seq_len, order);
  if (split == Split::kValidation) return nullptr;
  if (corpus.tokens() != nullptr) return std::make_unique<FileDataset>(corpus, seq_len, order);
  fail("{} has no {}documents", corpus.file().path().string(),
       split == Split::kTraining ? "training " : "");
}

void refuse_token(const std::string& source, int64_t token, int64_t vocab) {
  fail(
      "{} holds token {}, beyond the model's vocabulary of {}; was it made with another tokenizer?",
      source, token, vocab);
}

std::unique_ptr<Dataset> random_dataset(int64_t vocab, uint64_t seed) {
  return std::make_unique<RandomDataset>(vocab, seed);
}

}  // namespace trainer
