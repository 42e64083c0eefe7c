// RMSNorm on rows, for the operators that contain it.
#pragma once

#include "support/op_tester.h"

namespace stepfuse::test {

class NormReference {
 public:
  // Reads the rows of `x`, and `weight`, as they were before the last call.
  NormReference(const OpTester& test, const Tensor& x, const Tensor& weight, double weight_offset,
                stepfuse_norm_rounding rounding);

  // Whether h is rounded to 16 bits on the way to y and dweight.
  bool RoundsIntermediate() const { return rounds_intermediate_; }

  void AddResidual(const Values& residual);
  const Values& rows() const { return rows_; }

  Values Rstd(double eps) const;
  Refs Y(const Values& rstd, bool rounded) const;
  Refs Dx(const Values& rstd, const Refs& dy) const;
  void ExpectDweight(OpTester& test, const Tensor& dweight, bool accumulate, const Values& rstd,
                     const Refs& dy) const;

 private:
  double H(const Values& rstd, size_t row, size_t column, bool rounded) const;

  Dtype dtype_;
  size_t width_;
  bool rounds_intermediate_;
  Values rows_;
  Refs gain_;
};

}  // namespace stepfuse::test
