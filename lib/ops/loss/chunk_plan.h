// How a fused linear loss cuts logits [rows, vocab] into pieces that fit its workspace.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/call.h"
#include "core/views.h"

namespace stepfuse {

struct ChunkProblem {
  Backend backend = Backend::kCpu;
  int64_t rows = 0;
  int64_t vocab = 0;
  int64_t hidden = 0;
  DType logits = DType::kNone;
  // Over each row, each needing the last one's result for the whole row. Where rows are cut, each
  // makes the logits again.
  int passes = 1;
  bool has_teacher = false;  // a second model, with logits of its own and no gradient
  DType dx = DType::kNone;
  DType dweight = DType::kNone;
  bool int8_dweight = false;
};

struct Piece {
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t first_column = 0;
  int64_t columns = 0;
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
    Rows logits;
    Rows teacher_logits{};
    float* sums = nullptr;
    Workspace for_int8_dweight{};
  };
  Scratch take_scratch(Workspace& workspace, const ChunkProblem& problem) const;

  // Calls body(piece) for each piece, in order.
  template <class Body>
  void for_each_piece(const ChunkProblem& problem, const Body& body) const {
    for (int64_t row = 0; row < problem.rows; row += rows) {
      for (int64_t column = 0; column < problem.vocab; column += columns) {
        body(Piece{row, std::min(rows, problem.rows - row), column,
                   std::min(columns, problem.vocab - column)});
      }
    }
  }
};

WorkspaceSize chunk_workspace(const ChunkProblem& problem);

// The fastest plan within `bytes`, which is at least the least size. What it leaves is the GEMMs'.
ChunkPlan plan_chunks(const ChunkProblem& problem, size_t bytes);

}  // namespace stepfuse
