#include "data/batch.h"

#include <algorithm>
#include <stdexcept>

namespace trainer {

void Batch::read(const Dataset& dataset, const BatchShape& shape, const BatchSource& source) {
  const auto read_share = [&](int rank) {
    for (int64_t row = 0; row < shape.step_sequences(); ++row) {
      const auto of = [&](std::span<int64_t> all) {
        return all.subspan(row * shape.seq_len, shape.seq_len);
      };
      const Sequence sequence{of(inputs), of(targets), of(positions)};
      const int64_t index = source.first_sequence + rank * shape.step_sequences() + row;
      const int64_t length = dataset.read(index, sequence);
      if (index < source.end_sequence) {
        tokens += length;
      } else {
        std::fill(sequence.targets.begin(), sequence.targets.end(), kIgnoredTarget);
      }
    }
    if (source.ignored_token) {
      std::replace(targets.begin(), targets.end(), *source.ignored_token, kIgnoredTarget);
    }
    kept_targets +=
        shape.step_tokens() - std::count(targets.begin(), targets.end(), kIgnoredTarget);
  };

  // Each rank counts all ranks' targets itself, so that the host need not wait for an all-reduce.
  const bool all_targets_kept =
      !source.ignored_token && !dataset.document_bounds() &&
      source.first_sequence + source.ranks * shape.step_sequences() <= source.end_sequence;
  kept_targets = tokens = all_targets_kept ? (source.ranks - 1) * shape.step_tokens() : 0;
  for (int rank = 0; !all_targets_kept && rank < source.ranks; ++rank) {
    if (rank != source.rank) read_share(rank);
  }
  read_share(source.rank);
}

void Batch::write_offsets(const BatchShape& shape) const {
  if (offsets.empty()) return;
  const int64_t length = shape.micro_batch_tokens();
  const int64_t count = std::ssize(offsets) / shape.micro_batches;
  std::fill(offsets.begin(), offsets.end(), length);
  for (int64_t micro_batch = 0; micro_batch < shape.micro_batches; ++micro_batch) {
    for (int64_t token = 0, document = 0; token < length; ++token) {
      if (positions[micro_batch * length + token] != 0) continue;
      if (document == count - 1) throw std::logic_error("a batch has too many documents");
      offsets[micro_batch * count + document++] = token;
    }
  }
}

}  // namespace trainer
