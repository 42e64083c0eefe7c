// How a fused linear loss cuts logits [rows, vocab] into pieces that fit its workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/call.h"
#include "core/dtype.h"

namespace stepfuse {

struct ChunkProblem {
  Backend backend = Backend::kCpu;
  int64_t rows = 0;
  int64_t vocab = 0;
  int64_t hidden = 0;
  DType logits = DType::kNone;
  bool measures = false;        // the rows' statistics are not known yet
  bool wants_gradient = false;  // of anything
  DType dx = DType::kNone;
  DType dweight = DType::kNone;
};

struct ChunkPlan {
  // A piece's size. One of the two is the whole extent.
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t logit_stride = 0;
  // Which gradient, if any, is summed over the pieces in fp32 scratch and rounded at the end.
  bool sums_dx = false;
  bool sums_dweight = false;

  struct Scratch {
    void* logits;
    float* sums;
  };
  Scratch take_scratch(Workspace& workspace, const ChunkProblem& problem) const;
};

WorkspaceSize chunk_workspace(const ChunkProblem& problem);

// The fastest plan within `bytes`, which is at least the least size. What it leaves is the GEMMs'.
ChunkPlan plan_chunks(const ChunkProblem& problem, size_t bytes);

}  // namespace stepfuse
