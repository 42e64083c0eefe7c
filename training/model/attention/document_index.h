// Packed documents as cuDNN's variable-length mode takes them: a batch of fixed size and length, in
// which each member has its own start and true length. Spare members are empty.
#pragma once

#include <span>

#include "model/attention/attention.h"

namespace trainer {

class DocumentIndex {
 public:
  // Views of an index.
  struct Parts {
    Tensor packed_starts;      // I64 [capacity + 1]: in elements, within the rows of q, k and v
    Tensor out_starts;         // the same within the output
    Tensor statistics_starts;  // the same within [tokens, heads]
    Tensor lengths;            // I32 [capacity]
  };

  // The shape must have documents.
  explicit DocumentIndex(const AttentionShape& shape);

  [[nodiscard]] int64_t capacity() const { return capacity_; }
  [[nodiscard]] int64_t longest() const { return longest_; }

  [[nodiscard]] int64_t size() const { return kParts * part_size_; }
  [[nodiscard]] Parts parts(const Tensor& index) const;
  void write(std::span<const int64_t> positions, std::span<int64_t> index) const;

 private:
  enum Part : uint8_t { kPackedStarts, kOutStarts, kStatisticsStarts, kLengths, kParts };

  int64_t capacity_;
  int64_t longest_;
  int64_t part_size_;
  int64_t packed_width_;
  int64_t out_width_;
  int64_t heads_;
};

}  // namespace trainer
