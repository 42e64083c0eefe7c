// Parallel loops. Work is cut up by its size alone, so results do not depend on the thread count.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "core/layout.h"
#include "core/views.h"

namespace stepfuse::cpu {

// Calls body(row) for each row. `width` says roughly how much work a row is.
void for_each_row(int64_t rows, int64_t width, const std::function<void(int64_t)>& body);

// The same, where each row adds to `width` column sums, which are returned.
std::vector<double> sum_over_rows(int64_t rows, int64_t width,
                                  const std::function<void(int64_t, std::span<double>)>& body);

// The sums over i in [0, count) of the kTerms values of terms(i).
template <size_t kTerms, class Terms>
std::array<double, kTerms> sum(int64_t count, const Terms& terms) {
  constexpr int64_t kRun = 4096;
  const auto sums = sum_over_rows(ceil_div(count, kRun), kTerms, [&](int64_t run, auto totals) {
    std::array<double, kTerms> run_totals{};
    for (int64_t i = run * kRun; i < std::min(count, (run + 1) * kRun); ++i) {
      const auto values = terms(i);
      for (size_t term = 0; term < kTerms; ++term) run_totals[term] += values[term];
    }
    for (size_t term = 0; term < kTerms; ++term) totals[term] += run_totals[term];
  });
  std::array<double, kTerms> result{};
  std::copy_n(sums.begin(), kTerms, result.begin());
  return result;
}

// Calls body(operands, first, count) for runs of elements along the innermost dimension. `first` is
// the row-major index of the run's first element.
template <size_t kOperands, class Body>
void for_each_run(const Layout<kOperands>& layout, const Body& body) {
  constexpr int64_t kRun = 4096;
  if (layout.count() == 0) return;
  const int64_t inner = layout.sizes[0];
  const int64_t runs = ceil_div(inner, kRun);
  for_each_row(layout.count() / inner * runs, std::min(inner, kRun), [&](int64_t run) {
    const int64_t column = run % runs * kRun;
    const int64_t first = run / runs * inner + column;
    const auto offsets = layout.offsets(first);
    std::array<Values, kOperands> operands;
    for (size_t i = 0; i < kOperands; ++i) operands[i] = layout.operand(i, offsets[i]);
    body(operands, first, std::min(kRun, inner - column));
  });
}

}  // namespace stepfuse::cpu
