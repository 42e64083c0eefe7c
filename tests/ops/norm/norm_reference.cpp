#include "ops/norm/norm_reference.h"

namespace stepfuse::test {

NormReference::NormReference(const OpTester& test, const Tensor& x, const Tensor& weight,
                             double weight_offset, stepfuse_norm_rounding rounding)
    : dtype_(x.dtype),
      width_(Width(x)),
      rounds_intermediate_(rounding == STEPFUSE_NORM_ROUND_LLAMA && x.dtype != kF32),
      rows_(test.Before(x)),
      gain_(AsRefs(test.BeforeOr(weight, width_, 1))) {
  if (!IsGiven(weight)) return;
  for (Ref& gain : gain_) gain += weight_offset;
}

void NormReference::AddResidual(const Values& residual) {
  for (size_t i = 0; i < residual.size(); ++i) rows_[i] = Round(dtype_, rows_[i] + residual[i]);
}

Values NormReference::Rstd(double eps) const {
  Values rstd(rows_.size() / width_);
  for (size_t row = 0; row < rstd.size(); ++row) {
    double squares = 0;
    for (size_t i = row * width_; i < (row + 1) * width_; ++i) squares += rows_[i] * rows_[i];
    rstd[row] = 1 / std::sqrt(squares / width_ + eps);
  }
  return rstd;
}

double NormReference::H(const Values& rstd, size_t row, size_t column, bool rounded) const {
  const double h = rows_[row * width_ + column] * rstd[row];
  return rounded ? Round(dtype_, h) : h;
}

Refs NormReference::Y(const Values& rstd, bool rounded) const {
  Refs y(rows_.size());
  for (size_t row = 0; row < rstd.size(); ++row) {
    for (size_t j = 0; j < width_; ++j) y[row * width_ + j] = H(rstd, row, j, rounded) * gain_[j];
  }
  return y;
}

Refs NormReference::Dx(const Values& rstd, const Refs& dy) const {
  Refs dx(rows_.size());
  for (size_t row = 0; row < rstd.size(); ++row) {
    const auto m = [&](size_t j) { return dy[row * width_ + j] * gain_[j]; };
    Ref dot;
    for (size_t j = 0; j < width_; ++j) dot += m(j) * H(rstd, row, j, false);
    const Ref mean = dot / width_;
    for (size_t j = 0; j < width_; ++j) {
      dx[row * width_ + j] = rstd[row] * (m(j) - H(rstd, row, j, false) * mean);
    }
  }
  return dx;
}

void NormReference::ExpectDweight(OpTester& test, const Tensor& dweight, bool accumulate,
                                  const Values& rstd, const Refs& dy) const {
  if (!IsGiven(dweight)) return;
  const auto sum = [&](bool rounded) {
    Refs sums = test.StartOfSum(dweight, width_, accumulate);
    for (size_t row = 0; row < rstd.size(); ++row) {
      for (size_t j = 0; j < width_; ++j)
        sums[j] += dy[row * width_ + j] * H(rstd, row, j, rounded);
    }
    return sums;
  };
  test.ExpectClose(dweight, sum(false), rounds_intermediate_ ? sum(true) : Refs{});
}

}  // namespace stepfuse::test
