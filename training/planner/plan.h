#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "planner/packing.h"

namespace trainer {

struct PassPlan {
  std::vector<Lifetime> lifetimes;  // in the order of allocation
  Packing packing;
};

// The arena holds the resident tensors, then one range that each pass has to itself in turn.
struct MemoryPlan {
  std::map<std::string, size_t> resident_bytes_by_purpose;
  std::map<std::string, PassPlan> passes;
  size_t resident_bytes = 0;
  size_t pass_bytes = 0;
  size_t live_pass_bytes = 0;  // the most that is alive at once: no packing can be smaller

  [[nodiscard]] size_t total_bytes() const { return resident_bytes + pass_bytes; }
};

}  // namespace trainer
