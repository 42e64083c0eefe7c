#include "data/dataset.h"

#include "common/error.h"
#include "common/hash.h"
#include "data/shuffle.h"
#include "data/token_file.h"

namespace trainer {
namespace {

class FileDataset final : public Dataset {
 public:
  FileDataset(const Path& path, int64_t seq_len, bool shuffle, uint64_t seed)
      : path_(path),
        file_(path),
        seq_len_(seq_len),
        sequences_((file_.size() - 1) / seq_len),
        shuffle_(shuffle),
        seed_(seed_for(Randomness::kData, seed)) {
    if (sequences_ < 1) {
      fail("{} is too short: it has {} tokens, and one sequence of --seq-len {} takes {}",
           path.string(), file_.size(), seq_len, seq_len + 1);
    }
  }

  [[nodiscard]] std::string description() const override {
    return formatted("{}: {} {}, {} sequences an epoch, {}", path_.string(), file_.size(),
                     file_.is_text() ? "bytes of text" : "tokens", sequences_,
                     shuffle_ ? "shuffled" : "in order");
  }

  void read(int64_t index, std::span<int64_t> inputs, std::span<int64_t> targets) const override {
    const int64_t epoch = index / sequences_;
    uint64_t sequence = index % sequences_;
    if (shuffle_) sequence = shuffled_index(sequence, sequences_, keyed_hash(seed_, epoch));
    const int64_t first = static_cast<int64_t>(sequence) * seq_len_;
    file_.read(first, inputs);
    file_.read(first + 1, targets);
  }

 private:
  Path path_;
  TokenFile file_;
  int64_t seq_len_;
  int64_t sequences_;
  bool shuffle_;
  uint64_t seed_;
};

class RandomDataset final : public Dataset {
 public:
  RandomDataset(int64_t vocab, uint64_t seed)
      : vocab_(vocab), seed_(seed_for(Randomness::kData, seed)) {}

  [[nodiscard]] std::string description() const override {
    return "random tokens, since no --data was given: there is nothing to learn";
  }

  void read(int64_t index, std::span<int64_t> inputs, std::span<int64_t> targets) const override {
    const uint64_t key = keyed_hash(seed_, index);
    for (size_t position = 0; position < inputs.size(); ++position) {
      inputs[position] = static_cast<int64_t>(keyed_hash(key, position) % vocab_);
      targets[position] = static_cast<int64_t>(keyed_hash(key, position + 1) % vocab_);
    }
  }

 private:
  uint64_t vocab_;
  uint64_t seed_;
};

}  // namespace

std::unique_ptr<Dataset> open_dataset(const Path& path, int64_t seq_len, bool shuffle,
                                      uint64_t seed) {
  return std::make_unique<FileDataset>(path, seq_len, shuffle, seed);
}

std::unique_ptr<Dataset> random_dataset(int64_t vocab, uint64_t seed) {
  return std::make_unique<RandomDataset>(vocab, seed);
}

}  // namespace trainer
