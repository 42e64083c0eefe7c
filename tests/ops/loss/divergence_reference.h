// The float64 elements of the divergences, and their row masks.
#pragma once

#include "support/op_tester.h"

namespace stepfuse::test {

struct DivergenceRefs {
  Ref loss;
  Ref dx;
  Ref dtarget;
};

DivergenceRefs KlDivReference(double x, double target, bool log_target);
// The logarithms bring the sizes of whatever cancelled in making them.
DivergenceRefs JsdReference(Ref x, Ref target, double beta);
DivergenceRefs TvdReference(double x, double target);

// Absent at times. The last row stays, or a case of one wide row might compute nothing.
Tensor DrawRowMask(OpTester& test, const Shape& rows);

// 1 over `divisor` once the mask has taken its share, or 0 for a mean over nothing.
double InverseDivisor(const OpTester& test, const Tensor& row_mask, double divisor);

}  // namespace stepfuse::test
