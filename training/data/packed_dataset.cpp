// Documents are packed a window at a time, in an order that the seed picks once. Only each window's
// number of sequences is kept, and a window is packed again when one of them is read.
#include <algorithm>

#include "common/text.h"
#include "data/best_fit.h"
#include "data/dataset.h"

namespace trainer {
namespace {

// A window's last sequence is half empty on average, which wastes under 1% of this many.
constexpr int64_t kWindowSequences = 64;
constexpr int64_t kLeastWindowDocuments = 256;
// Attention takes padding as extra documents. A minimum length keeps their number low.
constexpr int64_t kLeastPaddingRun = 128;

class PackedDataset final : public Dataset {
 public:
  PackedDataset(const Corpus& corpus, Extent documents, int64_t seq_len, const Order& order)
      : source_(corpus.file()),
        file_(corpus.documents()),
        documents_(documents),
        seq_len_(seq_len),
        order_(order) {
    measure_documents();
    window_documents_ =
        std::max(kLeastWindowDocuments, kWindowSequences * seq_len / (inputs_ / documents.count));
    for (int64_t index = 0; index * window_documents_ < documents.count; ++index) {
      const BestFit packed = window(index);
      window_starts_.push_back(window_starts_.back() + packed.sequences());
      for (const auto& pieces : packed.shared_sequences()) {
        bounds_.per_sequence = std::max(bounds_.per_sequence, runs_in(pieces));
      }
    }
  }

  [[nodiscard]] std::string description() const override {
    const int64_t sequences = window_starts_.back();
    const double filled = static_cast<double>(inputs_) / static_cast<double>(sequences * seq_len_);
    return formatted(
        "{}: {} documents of {} tokens, packed {:.1f}% full, {} sequences an epoch, {}{}",
        source_.path().string(), documents_.count, inputs_ + documents_.count, 100 * filled,
        sequences, order_.description(),
        cut_ > 0 ? formatted("; {} cut, being longer than --seq-len", cut_) : "");
  }

  [[nodiscard]] std::optional<int64_t> sequences() const override { return window_starts_.back(); }
  [[nodiscard]] std::optional<DocumentBounds> document_bounds() const override { return bounds_; }

  [[nodiscard]] int64_t read(int64_t index, const Sequence& out) const override {
    int64_t filled = 0;
    source_.read([&] { filled = fill(index, out); });
    return filled;
  }

 private:
  [[nodiscard]] int64_t fill(int64_t index, const Sequence& out) const {
    const int64_t sequence = order_.item(index, window_starts_.back());
    const auto start = std::upper_bound(window_starts_.begin(), window_starts_.end(), sequence) - 1;
    int64_t place = 0;
    for (const Extent& piece : window(start - window_starts_.begin()).sequence(sequence - *start)) {
      for (int64_t position = 0; position < piece.count; ++position, ++place) {
        const DocumentFile::Token target = file_->token(piece.first + position + 1);
        out.inputs[place] = file_->token(piece.first + position).id;
        out.targets[place] = target.trained ? target.id : kIgnoredTarget;
        out.positions[place] = position;
      }
    }
    for (int64_t padding = place; padding < seq_len_; ++padding) {
      out.inputs[padding] = 0;
      out.targets[padding] = kIgnoredTarget;
      out.positions[padding] = (padding - place) % bounds_.longest;
    }
    return place;
  }

  void measure_documents() {
    int64_t longest = kLeastPaddingRun;
    for (int64_t index = 0; index < documents_.count; ++index) {
      const int64_t inputs = file_->document(documents_.first + index).count - 1;
      inputs_ += inputs;
      longest = std::max(longest, inputs);
      if (inputs > seq_len_) ++cut_;
    }
    bounds_ = {.per_sequence = 1, .longest = std::min(longest, seq_len_)};
  }

  [[nodiscard]] BestFit window(int64_t index) const {
    const int64_t first = index * window_documents_;
    const int64_t end = std::min(first + window_documents_, documents_.count);
    std::vector<Extent> members;
    for (int64_t place = first; place < end; ++place) {
      members.push_back(file_->document(documents_.first + order_.item(place, documents_.count)));
    }
    return {members, seq_len_};
  }

  // How many documents a sequence has, counting those that its padding is cut into.
  [[nodiscard]] int64_t runs_in(const std::vector<Extent>& pieces) const {
    int64_t padding = seq_len_;
    for (const Extent& piece : pieces) padding -= piece.count;
    return std::ssize(pieces) + (padding + bounds_.longest - 1) / bounds_.longest;
  }

  const DataFile& source_;
  const DocumentFile* file_;
  Extent documents_;
  int64_t seq_len_;
  Order order_;
  int64_t inputs_ = 0;
  int64_t cut_ = 0;
  DocumentBounds bounds_;
  int64_t window_documents_ = 0;
  std::vector<int64_t> window_starts_{0};  // each one's first sequence, and then their number
};

}  // namespace

std::unique_ptr<Dataset> pack_documents(const Corpus& corpus, Extent documents, int64_t seq_len,
                                        const Order& order) {
  return std::make_unique<PackedDataset>(corpus, documents, seq_len, order);
}

}  // namespace trainer
