#pragma once

#include <cstdint>

namespace trainer {

// Where `index` goes in the permutation of [0, count) that `key` picks. It takes constant memory
// and expected constant time, whatever the count.
uint64_t shuffled_index(uint64_t index, uint64_t count, uint64_t key);

}  // namespace trainer
