// Each unit is padded and cut into equal shards, one a rank. Only the last ones hold padding.
#pragma once

#include <algorithm>
#include <cstdint>

#include "parameters/layout.h"
#include "parameters/state_shard.h"

namespace trainer {

struct Partition {
  int rank = 0;
  int ranks = 1;

  // With its padding. Shards start at aligned addresses, which the vector kernels and NCCL prefer.
  [[nodiscard]] int64_t shard_size(const Unit& unit) const {
    constexpr int64_t kGranule = 128;
    static_assert(kGranule % kMomentBlock == 0, "no block of int8 moments may span two ranks");
    const int64_t stride = ranks * kGranule;
    return ranks == 1 ? unit.size : (unit.size + stride - 1) / stride * kGranule;
  }
  [[nodiscard]] int64_t padded_size(const Unit& unit) const { return ranks * shard_size(unit); }

  // This rank's elements, without padding. A rank may have none of a small unit.
  [[nodiscard]] Range owned(const Unit& unit) const {
    return {std::min(rank * shard_size(unit), unit.size),
            std::min((rank + 1) * shard_size(unit), unit.size)};
  }
};

}  // namespace trainer
