#include "data/batch.h"

#include <algorithm>

namespace trainer {

void Batch::read(const Dataset& dataset, const BatchShape& shape, int64_t step) {
  const int64_t first_sequence = (step - 1) * shape.step_sequences();
  for (int64_t row = 0; row < shape.step_sequences(); ++row) {
    dataset.read(first_sequence + row, inputs.subspan(row * shape.seq_len, shape.seq_len),
                 targets.subspan(row * shape.seq_len, shape.seq_len));
  }
  kept_targets = shape.step_tokens() - std::count(targets.begin(), targets.end(), kIgnoredTarget);
}

}  // namespace trainer
