// How the column kernel cuts a matrix up. A column's scale needs all of its rows, so the blocks of
// a cluster share a strip of columns and keep it in shared memory until they have the scales.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "cuda/device.h"
#include "ops/quantize/rotation.h"

namespace stepfuse::cuda {

struct StripPlan {
  static constexpr int kMaxColumns = 64;
  static constexpr int kStaticSharedBytes = 14 << 10;

  int columns = kMaxColumns;
  int block_runs = 1;
  int64_t blocks = 1;  // down a strip
  // If not, one launch measures the strips and another reads them again.
  bool on_chip = false;
  int results = 1;

  size_t shared_bytes() const { return size_t{2} * kRotatedRun * columns * block_runs * results; }
};

inline StripPlan plan_strips(const DeviceLimits& limits, int64_t rows, int results) {
  const int64_t runs = ceil_div(rows, kRotatedRun);
  const size_t most_bytes = limits.max_shared_bytes - StripPlan::kStaticSharedBytes;
  const int cluster =
      std::min(limits.max_cluster_blocks, getenv("SF_CLUSTER") ? atoi(getenv("SF_CLUSTER")) : 16);
  const size_t first_bytes = getenv("SF_KB") ? atoi(getenv("SF_KB")) * 1024 : size_t{100} << 10;
  StripPlan plan{.results = results};
  // Wide strips read memory well, and a second block hides the first one's wait for its scales.
  for (const size_t bytes : {first_bytes, most_bytes}) {
    if (getenv("SF_TWICE") || ceil_div(runs, cluster) > 64) break;
    plan.block_runs = static_cast<int>(ceil_div(runs, cluster));
    plan.blocks = ceil_div(runs, plan.block_runs);
    plan.on_chip = true;
    for (plan.columns = StripPlan::kMaxColumns; plan.columns >= 32;
         plan.columns /= 2) {
      if (plan.shared_bytes() <= bytes) return plan;
    }
  }
  return {.columns = results == 1 ? 64 : 32, .blocks = runs, .results = results};
}

}  // namespace stepfuse::cuda
