#pragma once

#include <cstdint>

#include "core/views.h"

namespace stepfuse {

// u[m, depth] v[n, depth]^T, which a product adds to its result. Both are dense, and start on 16
// bytes.
struct LowRank {
  static constexpr int kStep = 16;  // of depth: one tensor-core instruction

  int64_t depth = 0;  // 0 if there is nothing to add
  Rows u{};
  Rows v{};
};

}  // namespace stepfuse
