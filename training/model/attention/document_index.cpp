#include "model/attention/document_index.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <vector>

namespace trainer {

DocumentIndex::DocumentIndex(const AttentionShape& shape)
    : capacity_(shape.batch * shape.documents.value().per_sequence),
      longest_(shape.documents.value().longest),
      // Each part starts on 16 bytes.
      part_size_((capacity_ + 2) / 2 * 2),
      packed_width_((shape.heads + 2 * shape.kv_heads) * shape.head_dim),
      out_width_(shape.heads * shape.head_dim),
      heads_(shape.heads) {}

DocumentIndex::Parts DocumentIndex::parts(const Tensor& index) const {
  const auto part = [&](Part which) { return index.slice(0, which * part_size_, capacity_ + 1); };
  return {part(kPackedStarts), part(kOutStarts), part(kStatisticsStarts),
          Tensor(part(kLengths).data, kI32, {capacity_})};
}

void DocumentIndex::write(std::span<const int64_t> positions, std::span<int64_t> index) const {
  std::vector<int64_t> starts;
  for (int64_t token = 0; token < std::ssize(positions); ++token) {
    if (positions[token] == 0) starts.push_back(token);
  }
  if (std::ssize(starts) > capacity_) throw std::logic_error("a batch has too many documents");
  starts.resize(capacity_ + 1, std::ssize(positions));

  std::fill(index.begin(), index.end(), 0);
  std::vector<int32_t> lengths;
  for (int64_t member = 0; member <= capacity_; ++member) {
    index[kPackedStarts * part_size_ + member] = starts[member] * packed_width_;
    index[kOutStarts * part_size_ + member] = starts[member] * out_width_;
    index[kStatisticsStarts * part_size_ + member] = starts[member] * heads_;
    if (member > 0) lengths.push_back(static_cast<int32_t>(starts[member] - starts[member - 1]));
  }
  std::memcpy(&index[kLengths * part_size_], lengths.data(), lengths.size() * sizeof(int32_t));
}

}  // namespace trainer
