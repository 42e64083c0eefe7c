// How much workspace the shared CUDA mechanisms need. Free of CUDA, because a size query must work
// in any build and on any machine.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/call.h"

namespace stepfuse::cuda {

// sum.cuh: one block sums this many items alone; more take a cluster, or else two stages. Each item
// of a thread waits for memory in turn, so more blocks soon cost less.
inline constexpr int64_t kSingleBlockItems = 1024;
inline constexpr int64_t kMaxSumBlocks = 1024;

inline double* take_sum_partials(Workspace& workspace, int64_t items, int terms) {
  return workspace.take<double>(items > kSingleBlockItems ? kMaxSumBlocks * terms : 0);
}

inline WorkspaceSize sum_workspace(Backend backend, int64_t items, int terms) {
  Workspace counter;
  if (backend == Backend::kCuda) take_sum_partials(counter, items, terms);
  return WorkspaceSize::exactly(counter.used());
}

// Column sums over rows: each block that runs writes one row of partial sums, so the workspace
// bounds the blocks. Even the least splits each fp32 sum 32 ways.
inline constexpr int64_t kLeastPartialRows = 32;
inline constexpr int64_t kMaxPartialRows = 1024;

// Samples are equal runs of rows that are summed apart, and each needs a partial row of its own.
inline WorkspaceSize column_sum_workspace(int64_t rows, int64_t width, int64_t samples = 1) {
  if (samples == 0) return {};
  constexpr int64_t kPreferredFloats = int64_t{8} << 20;
  const auto bytes = [&](int64_t partial_rows) {
    Workspace counter;
    counter.take<float>(std::min(rows, round_up(partial_rows, samples)) * width);
    return counter.used();
  };
  const int64_t affordable = kPreferredFloats / std::max<int64_t>(width, 1);
  return {bytes(kLeastPartialRows),
          bytes(std::clamp(affordable, kLeastPartialRows, kMaxPartialRows))};
}

}  // namespace stepfuse::cuda
