#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>

#include "data/dataset.h"

namespace trainer {

struct BatchShape {
  int64_t seq_len = 0;
  int64_t batch_size = 0;     // sequences in a micro-batch
  int64_t micro_batches = 1;  // in a step

  [[nodiscard]] int64_t micro_batch_tokens() const { return batch_size * seq_len; }
  [[nodiscard]] int64_t step_sequences() const { return micro_batches * batch_size; }
  [[nodiscard]] int64_t step_tokens() const { return step_sequences() * seq_len; }
};

// Which sequences a step takes. Each rank has a run of them, in the order of the ranks.
struct BatchSource {
  int64_t first_sequence = 0;  // of the first rank
  int rank = 0;
  int ranks = 1;
  std::optional<int64_t> ignored_token{};  // as a target, it becomes kIgnoredTarget
  int64_t end_sequence = std::numeric_limits<int64_t>::max();  // any from here on is padding
};

// A rank's tokens for one step on the host, a micro-batch after another. A dry pass leaves it
// empty.
struct Batch {
  std::span<int64_t> inputs;
  std::span<int64_t> targets;
  std::span<int64_t> positions;
  std::span<int64_t> offsets{};  // of packed documents, within their micro-batch
  // On all ranks.
  int64_t kept_targets = 0;  // those that are not ignored
  int64_t tokens = 0;        // those that are not padding

  void read(const Dataset& dataset, const BatchShape& shape, const BatchSource& source);
  // From the positions. Spare offsets repeat the micro-batch's end.
  void write_offsets(const BatchShape& shape) const;
};

}  // namespace trainer
