// Places buffers in one range of memory so that no two that are alive together overlap.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace trainer {

// A buffer that is alive from time `begin` up to, but not at, time `end`.
struct Lifetime {
  size_t bytes = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

struct Packing {
  std::vector<size_t> offsets;  // one for each lifetime, each a sum of the sizes of others
  size_t bytes = 0;
};

// The best packing is NP-hard to find. This takes the smallest of a few greedy ones.
Packing pack(const std::vector<Lifetime>& lifetimes);

}  // namespace trainer
