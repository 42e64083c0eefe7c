// Packing documents into sequences.
#pragma once

#include <cstdint>
#include <vector>

#include "data/document_file.h"

namespace trainer {

// The sequences that some documents make. Extents here are of inputs: a document's last token is
// only ever a target, and needs no place.
class BestFit {
 public:
  // A document too long for a sequence fills whole ones. The rest go, longest first, each into the
  // fullest sequence that has room.
  BestFit(const std::vector<Extent>& documents, int64_t seq_len);

  [[nodiscard]] int64_t sequences() const { return whole_sequences_ + std::ssize(shared_); }
  [[nodiscard]] std::vector<Extent> sequence(int64_t index) const;
  // The sequences that no single document fills.
  [[nodiscard]] const std::vector<std::vector<Extent>>& shared_sequences() const { return shared_; }

 private:
  int64_t seq_len_;
  std::vector<Extent> whole_;  // each a multiple of seq_len long
  int64_t whole_sequences_ = 0;
  std::vector<std::vector<Extent>> shared_;
};

}  // namespace trainer
