#include "data/batch.h"

#include <algorithm>

namespace trainer {

void Batch::read(const Dataset& dataset, const BatchShape& shape, const BatchSource& source) {
  // Returns how many of the rank's targets are kept.
  const auto read_share = [&](int rank) {
    const int64_t first_sequence = source.first_sequence + rank * shape.step_sequences();
    for (int64_t row = 0; row < shape.step_sequences(); ++row) {
      dataset.read(first_sequence + row, inputs.subspan(row * shape.seq_len, shape.seq_len),
                   targets.subspan(row * shape.seq_len, shape.seq_len));
    }
    if (source.ignored_token) {
      std::replace(targets.begin(), targets.end(), *source.ignored_token, kIgnoredTarget);
    }
    return shape.step_tokens() - std::count(targets.begin(), targets.end(), kIgnoredTarget);
  };

  // Counting the others' targets here spares the step an exchange that the host must wait for.
  kept_targets = 0;
  for (int rank = 0; rank < source.ranks; ++rank) {
    if (rank == source.rank) continue;
    kept_targets += source.ignored_token ? read_share(rank) : shape.step_tokens();
  }
  kept_targets += read_share(source.rank);
}

}  // namespace trainer
