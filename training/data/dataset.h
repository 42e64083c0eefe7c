#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "common/files.h"
#include "common/immovable.h"

namespace trainer {

// The target of a token from which nothing is to be learnt.
constexpr int64_t kIgnoredTarget = -100;

// An endless series of sequences. Each is a pure function of the seed and its index, so the data
// that a step sees does not depend on how the step is cut into micro-batches, or on who reads it.
class Dataset : Immovable {
 public:
  virtual ~Dataset() = default;
  [[nodiscard]] virtual std::string description() const = 0;
  virtual void read(int64_t index, std::span<int64_t> inputs, std::span<int64_t> targets) const = 0;
};

// Cuts a token file into sequences, and takes each once an epoch.
std::unique_ptr<Dataset> open_dataset(const Path& path, int64_t seq_len, bool shuffle,
                                      uint64_t seed);

std::unique_ptr<Dataset> random_dataset(int64_t vocab, uint64_t seed);

}  // namespace trainer
