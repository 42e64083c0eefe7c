// The float64 elements of the divergences, with their reductions and row masks.
#pragma once

#include "support/op_tester.h"

namespace stepfuse::test {

inline constexpr stepfuse_reduction kMean = STEPFUSE_REDUCTION_MEAN;
inline constexpr stepfuse_reduction kSum = STEPFUSE_REDUCTION_SUM;
inline constexpr stepfuse_reduction kNone = STEPFUSE_REDUCTION_NONE;
inline constexpr stepfuse_reduction kBatchMean = STEPFUSE_REDUCTION_BATCHMEAN;

struct DivergenceRefs {
  Ref loss;
  Ref dx;
  Ref dtarget;
};

// p (log_p - other), or 0 where p is 0.
inline Ref Term(double p, Ref log_p, Ref other) { return p == 0 ? Ref{} : p * (log_p - other); }

inline DivergenceRefs KlDivReference(double x, double target, bool log_target) {
  const double p = log_target ? std::exp(target) : target;
  if (p == 0) return {};
  const Ref log_ratio = AsLogarithm(log_target ? target : std::log(p)) - x;
  return {p * log_ratio, -p, (log_target ? p : 1) * (log_ratio + 1)};
}

// The logarithms bring the sizes of whatever cancelled in making them.
inline DivergenceRefs JsdReference(Ref x, Ref target, double beta) {
  const double q = std::exp(x.value), p = std::exp(target.value);
  if (beta == 0) return {Term(p, target, x), -p, Term(p, target, x) + p};
  if (beta == 1) return {Term(q, x, target), Term(q, x, target) + q, -q};
  const Ref log_m = AsLogarithm(std::log(beta * p + (1 - beta) * q));
  const Ref of_x = Term((1 - beta) * q, x, log_m), of_target = Term(beta * p, target, log_m);
  return {of_x + of_target, of_x, of_target};
}

inline DivergenceRefs TvdReference(double x, double target) {
  const double sign = x == target ? 0 : (x > target ? 1 : -1);
  return {std::abs(x - target) / 2, sign / 2, -sign / 2};
}

// Absent at times. The last row stays, or a case of one wide row might compute nothing.
inline Tensor DrawRowMask(OpTester& test, const Shape& rows) {
  if (!test.Gives(0.5)) return kAbsent;
  Random& random = test.random();
  Values mask(Count(rows), 1);
  for (size_t row = 0; row + 1 < mask.size(); ++row) mask[row] = random.OneOf({0, 1, 1, 255});
  // The ABI's probes expect an index tensor to be refused as U8, which a mask is not.
  const Dtype dtype = test.conditions().all_tensors ? kU8 : random.OneOf({kU8, kI32, kI64});
  return test.Input(dtype, rows, mask, Layout::kSpaced);
}

// 1 over `divisor` once the mask has taken its share, or 0 for a mean over nothing.
inline double InverseDivisor(const OpTester& test, const Tensor& row_mask, double divisor) {
  if (IsGiven(row_mask)) {
    const Values mask = test.Before(row_mask);
    const int64_t kept = std::ssize(mask) - std::count(mask.begin(), mask.end(), 0);
    divisor = kept == 0 ? 0 : divisor * kept / std::ssize(mask);
  }
  return divisor == 0 ? 0 : 1.0 / divisor;
}

}  // namespace stepfuse::test
