// How the column kernel cuts a matrix up. A column's scale needs all of its rows, so the blocks of
// a cluster share a strip of columns and keep it in shared memory until they have the scales.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>

#include "cuda/device.h"
#include "ops/quantize/rotation.h"

namespace stepfuse::cuda {

struct StripPlan {
  static constexpr int kThreads = 256;
  static constexpr int kStaticSharedBytes = 25 << 10;

  int columns = 32;
  int block_runs = 1;
  int blocks = 1;  // down a strip
  // If not, one launch measures the strips and another reads them again.
  bool on_chip = false;
  int results = 1;

  size_t shared_bytes() const { return size_t{2} * kRotatedRun * columns * block_runs * results; }
};

inline StripPlan plan_strips(const DeviceLimits& limits, int64_t rows, int results) {
  const int runs = static_cast<int>(ceil_div<int64_t>(rows, kRotatedRun));
  const size_t most_bytes = limits.max_shared_bytes - StripPlan::kStaticSharedBytes;
  int c[2] = {32, 8};
  if (results > 1 || runs > 32) c[1] = 16;
  char name[32];
  snprintf(name, 32, "SF_P%d_%d", results, runs);
  const char* text = getenv(name) ? getenv(name) : getenv("SF_P");
  if (text) sscanf(text, "%d/%d", c, c + 1);
  StripPlan plan{.columns = c[0], .results = results};
  plan.block_runs = ceil_div(runs, std::clamp(c[1], 1, limits.max_cluster_blocks));
  plan.on_chip = c[1] > 0 && plan.shared_bytes() <= most_bytes;
  if (!plan.on_chip) plan.block_runs = results == 1 ? 64 / plan.columns : 1;
  plan.blocks = ceil_div(runs, plan.block_runs);
  return plan;
}

inline unsigned strip_groups(int64_t strips, int64_t resident) {
  const int64_t most = getenv("SF_K") ? atoi(getenv("SF_K")) : 100;
  resident = std::max<int64_t>(resident, 1);
  const int64_t rounds = ceil_div(strips, resident);
  const int64_t each = ceil_div(rounds, ceil_div(rounds, most));
  return static_cast<unsigned>(std::min<int64_t>(ceil_div(strips, each), 65535));
}

}  // namespace stepfuse::cuda
