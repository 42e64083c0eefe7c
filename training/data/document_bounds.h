#pragma once

#include <cstdint>

namespace trainer {

// What no packed sequence exceeds. Padding counts as documents.
struct DocumentBounds {
  int64_t per_sequence = 1;
  int64_t longest = 0;

  // Enough for the start of each document of so many sequences, and for their end.
  [[nodiscard]] int64_t offset_count(int64_t sequences) const {
    return sequences * per_sequence + 1;
  }
};

}  // namespace trainer
