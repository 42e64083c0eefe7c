// What softmax, sparsemax and multi-token attention share: the causal mask, and a row's sparsemax.
#pragma once

#include "support/op_tester.h"

namespace stepfuse::test {

// Calls visit(first, end) for the entries of each row that the mask leaves.
template <typename Visit>
void ForEachVisibleRow(const Tensor& rows, bool causal, const Visit& visit) {
  const int64_t width = Width(rows), queries = causal ? rows.shape[rows.rank - 2] : 1;
  for (int64_t first = 0; first < Count(rows); first += width) {
    visit(first, first + first / width % queries + width - queries + 1);
  }
}

inline void PutNanBehindMask(OpTester& test, const Tensor& rows) {
  Values values = test.After(rows);
  ForEachVisibleRow(rows, true, [&](int64_t first, int64_t end) {
    std::fill(values.begin() + end, values.begin() + first + Width(rows), kNan);
  });
  test.Write(rows, values);
}

// The mask needs at least as many keys as queries.
inline bool DrawCausal(Random& random, const Shape& shape) {
  return shape.size() > 1 && shape.end()[-2] <= shape.back() && random.Chance(0.3);
}

// By sorting. Values are measured from the largest, so that 1 is not lost beside a huge one, but
// sizes are those of the plain formula.
inline Refs SparsemaxOf(const Values& x) {
  Values sorted = x;
  if (std::any_of(x.begin(), x.end(), [](double value) { return std::isnan(value); })) {
    sorted = {kNan};
  }
  std::sort(sorted.begin(), sorted.end(), std::greater<>());
  const double largest = sorted[0];
  Refs y(x.size(), std::isfinite(largest) ? 0 : kNan);
  if (!std::isfinite(largest)) return y;

  Ref sum = -1;
  int64_t count = 0;
  for (const double value : sorted) {
    if (count > 0 && value - largest <= sum.value / count) break;
    sum += Ref(value - largest, std::abs(value));
    ++count;
  }
  for (size_t i = 0; i < x.size(); ++i) {
    const Ref excess = Ref(x[i] - largest, std::abs(x[i])) - sum / count;
    // An entry that is clearly below the threshold must be exactly 0.
    if (excess.value > -kRelativeError * excess.size)
      y[i] = {std::max(excess.value, 0.0), excess.size};
  }
  return y;
}

}  // namespace stepfuse::test
