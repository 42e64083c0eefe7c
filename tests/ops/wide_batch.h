// A few wide rows are spread over the biggest cluster, so the sweep of RowWidths() never streams a
// row through a smaller one. A kernel that sums columns does that in a batch of this shape.
#pragma once

#include "support/number.h"

namespace stepfuse::test {

inline constexpr int64_t kWideBatchRows = 100;

inline std::vector<int64_t> WideBatchWidths(Dtype dtype) {
  const int64_t width = (1 << 20) / SizeOf(dtype);
  return {width - 1, width};
}

}  // namespace stepfuse::test
