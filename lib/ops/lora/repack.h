// Moving the thin matrices of a LoRA layer between its products.
#pragma once

#include <array>

#include "core/call.h"
#include "core/views.h"
#include "ops/quantize/rotation.h"

namespace stepfuse {

// Positions along a matrix, from `begin` up to `end`.
struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  STEPFUSE_HOST_DEVICE int64_t size() const { return end - begin; }
  STEPFUSE_HOST_DEVICE bool has(int64_t position) const {
    return begin <= position && position < end;
  }
  // A rotation spreads a value over its whole run.
  STEPFUSE_HOST_DEVICE Interval whole_runs() const {
    return {begin / kRotatedRun * kRotatedRun, round_up(end, kRotatedRun)};
  }
};

// A few ranks at many positions, which are tokens, inputs or outputs. All else reads as zero.
struct Thin {
  Values values{};  // rank 0's, from span.begin on. If not given, every element is 1
  int64_t rank_stride = 0;
  int64_t ranks = 0;
  Interval span{};

  // With a row for each rank, or for each position.
  static Thin by_rank(const Rows& rows, int64_t ranks, Interval span) {
    return {rows[0], rows.stride, ranks, span};
  }
  static Thin by_position(const Rows& rows, int64_t ranks, Interval span) {
    return {{rows.data, rows.dtype, rows.stride}, 1, ranks, span};
  }

  // `count` of the ranks, from the first-th on.
  Thin slice(int64_t first, int64_t count) const {
    Thin part = *this;
    part.values.data = flat().from(first * rank_stride).data;
    part.ranks = count;
    return part;
  }

  STEPFUSE_HOST_DEVICE bool has(int64_t rank, int64_t position) const {
    return rank < ranks && span.has(position);
  }
  STEPFUSE_HOST_DEVICE Values flat() const { return {values.data, values.dtype}; }
  STEPFUSE_HOST_DEVICE int64_t offset(int64_t rank, int64_t position) const {
    return rank * rank_stride + (position - span.begin) * values.stride;
  }
};

// to = factor * position_factors * the sum of `parts` matrices like `from`, perhaps rotated along
// its positions as int8.h's operands are. It is all done in fp32.
struct Repack {
  Thin from{};
  Thin to{};
  int parts = 1;  // if there are more, they are F32
  int64_t part_stride = 0;
  float factor = 1;
  std::array<Values, 2> position_factors{};  // optional, F32
  bool rotates = false;
  bool accumulate = false;
};

// Several that share a launch, since each is too small to fill a GPU.
struct Repacks {
  static constexpr int kMost = 6;

  std::array<Repack, kMost> jobs;
  int count = 0;

  void add(const Repack& job) {
    if (job.to.values && job.to.ranks > 0 && job.to.span.size() > 0) jobs.at(count++) = job;
  }
  // Zeros, in the ranks of `to` from the first-th on.
  void pad(const Thin& to, int64_t first) { add({.to = to.slice(first, to.ranks - first)}); }
};

void run(CpuCall call, const Repacks& repacks);
void run(CudaCall call, const Repacks& repacks);

}  // namespace stepfuse
