// The accuracy bar. Each check returns what is wrong, or an empty string.
#pragma once

#include "support/view.h"

namespace stepfuse::test {

// What fp32 arithmetic may lose, as a share of a Ref's size.
inline constexpr double kRelativeError = 1e-5;

struct Tolerance {
  // Half an ulp for rounding to nearest, and a whole one for stochastic rounding.
  double ulps = 0.5;
  // Unless this is set, NaN fails even where the reference has it too.
  bool nan_is_expected = false;
};

// Every element lies within `ulps` + 1e-5 of its size + 1e-30 of the reference.
std::string CheckElements(const Tensor& view, const Values& got, const Refs& want,
                          Tolerance tolerance);

// For results with 16-bit intermediates, where a single element has no useful bound.
// `rounded` is the reference with those roundings put in, and B is its L2 error after the last
// rounding. The whole may be off by 2B, and a row by four times the larger of its own B and its
// share of the whole's; each also by 1e-5 of the sizes' norm and an ulp of its largest element.
std::string CheckNorms(const Tensor& view, const Values& got, const Refs& want, const Refs& rounded,
                       int64_t row_width, Tolerance tolerance);

}  // namespace stepfuse::test
