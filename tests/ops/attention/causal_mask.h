// The causal mask of softmax and sparsemax.
#pragma once

#include "support/op_tester.h"

namespace stepfuse::test {

// The entries of a row that the mask leaves.
inline int64_t VisibleWidth(const Tensor& rows, int64_t row, bool causal) {
  if (!causal) return Width(rows);
  const int64_t queries = rows.shape[rows.rank - 2];
  return row % queries + Width(rows) - queries + 1;
}

inline void PutNanBehindMask(OpTester& test, const Tensor& rows) {
  Values values = test.After(rows);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    if (i % Width(rows) >= VisibleWidth(rows, i / Width(rows), true)) values[i] = kNan;
  }
  test.Write(rows, values);
}

}  // namespace stepfuse::test
