// The product of a layer's input, or its output's gradient, with a thin matrix. It does so little
// arithmetic that reading the large matrix is all of its cost.
#pragma once

#include <algorithm>

#include "gemm/gemm.h"
#include "ops/lora/repack.h"

namespace stepfuse {

inline constexpr int kMaxAdapters = 3;

// The columns that each group of `ranks` ranks has to do with.
struct RankGroups {
  int64_t ranks = 0;
  int count = 0;
  std::array<Interval, kMaxAdapters> columns{};

  int64_t all_ranks() const { return count * ranks; }
};

enum class SumAlong : uint8_t { kRows, kColumns };

// sums[rank, row]    = the sum over columns of factors[rank, column] * matrix[row, column], or
// sums[rank, column] = the sum over rows    of factors[rank, row]    * matrix[row, column]
//
// Both thin matrices are padded to whole runs, and the factors' padding must be zero.
class ThinProduct {
 public:
  // A block of the GPU's kernel makes this many sums of each rank.
  static constexpr int kTile = 64;

  int64_t rows;
  int64_t width;
  Rows matrix;  // float, or I8 with BF16 factors
  SumAlong along;
  RankGroups groups;
  Rows factors;
  Rows sums;  // F32: one matrix for each part of the sum
  // Its operands were complete before the GPU's last kernel began, so it may start beside that one.
  bool overlaps = false;

  ThinProduct(Workspace& workspace, int64_t row_count, int64_t column_count, const Rows& large,
              SumAlong sum_along, const RankGroups& rank_groups, DType factor_dtype)
      : rows(row_count), width(column_count), matrix(large), along(sum_along), groups(rank_groups) {
    for (Interval& span : groups.columns)
      span = {span.whole_runs().begin, std::min(span.whole_runs().end, width)};
    const int64_t terms = round_up(along == SumAlong::kRows ? width : rows, kRotatedRun);
    const int64_t results = round_up(along == SumAlong::kRows ? rows : width, kRotatedRun);
    factors = {workspace.take<char>(groups.all_ranks() * terms * size_of(factor_dtype)),
               factor_dtype, terms};
    sums = {workspace.take<float>(most_parts() * groups.all_ranks() * results), DType::kF32,
            results};
  }

  STEPFUSE_HOST_DEVICE Interval terms_of(int group) const {
    return along == SumAlong::kRows ? groups.columns[group] : Interval{0, rows};
  }
  STEPFUSE_HOST_DEVICE Interval results_of(int group) const {
    return along == SumAlong::kRows ? Interval{0, rows} : groups.columns[group];
  }

  int64_t tiles() const {
    int64_t count = 0;
    for (int group = 0; group < groups.count; ++group)
      count += ceil_div(results_of(group).size(), kTile);
    return count;
  }

  // Enough to give each multiprocessor of a large GPU two blocks, if each then has work to do.
  int most_parts() const {
    constexpr int64_t kBlocks = 264;
    constexpr int64_t kLeastTerms = 1024;
    const int64_t terms = along == SumAlong::kRows ? width : rows;
    const int64_t parts = std::min(kBlocks / std::max<int64_t>(tiles(), 1), terms / kLeastTerms);
    return static_cast<int>(std::max<int64_t>(parts, 1));
  }

  // Where the factors are to be written.
  Thin factors_view() const {
    return Thin::by_rank(factors, groups.all_ranks(), {0, factors.stride});
  }

  // Reads one group's sums, or with no group, all. `parts` is what multiply() returned.
  Repack sums_into(const Thin& to, int parts, int group = -1) const {
    const Interval span = results_of(std::max(group, 0));
    const Rows first = sums.from(std::max(group, 0) * groups.ranks, span.begin);
    return {.from = Thin::by_rank(first, group < 0 ? groups.all_ranks() : groups.ranks, span),
            .to = to,
            .parts = parts,
            .part_stride = groups.all_ranks() * sums.stride};
  }

  bool is_empty() const { return rows == 0 || width == 0 || groups.all_ranks() == 0; }
};

// These return the number of parts that they have written. The product is not empty.
int multiply_in_parts(CpuCall call, const ThinProduct& product);
int multiply_in_parts(CudaCall call, const ThinProduct& product);

template <class Call>
int multiply(const Call& call, const ThinProduct& product) {
  return product.is_empty() ? 0 : multiply_in_parts(call, product);
}

// For a float matrix.
template <class Call>
int multiply_by_gemm(const Call& call, const ThinProduct& product) {
  const bool along_rows = product.along == SumAlong::kRows;
  const int64_t ranks = product.groups.ranks;
  for (int group = 0; group < product.groups.count; ++group) {
    const Interval terms = product.terms_of(group);
    const Interval results = product.results_of(group);
    multiply(call, ranks, results.size(), terms.size(),
             {product.factors.from(group * ranks, terms.begin)},
             {product.matrix.from(0, product.groups.columns[group].begin), along_rows},
             product.sums.from(group * ranks, results.begin), /*add=*/false);
  }
  return 1;
}

}  // namespace stepfuse
