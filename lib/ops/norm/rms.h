// RMS normalisation of one row: what RMSNorm and the per-head norm share.
#pragma once

#include <stepfuse/norm.h>

#include <span>

#include "core/arguments.h"
#include "core/views.h"
#include "cpu/floats.h"

namespace stepfuse {

inline constexpr double kDefaultRmsEps = 0x1p-23;

struct RmsGain {
  Values weight;  // optional
  float offset = 0;
  bool llama_rounding = false;

  static RmsGain parse(const Tensor& weight, const Tensor& x, double offset,
                       stepfuse_norm_rounding rounding);
};

namespace cpu {

float reciprocal_rms(const Floats& x, float eps);

class RmsRows {
 public:
  RmsRows(const RmsGain& gain, DType dtype, int64_t width);

  const Floats& gain() const { return gain_; }
  Floats forward(const Floats& x, float rstd) const;
  // Returns dx, and adds this row's share to `dweight` unless that is empty.
  Floats backward(const Floats& dy, const Floats& x, float rstd, std::span<double> dweight) const;

 private:
  float normalized(float x, float rstd) const { return round_to(intermediate_dtype_, x * rstd); }

  Floats gain_;
  DType intermediate_dtype_;
};

}  // namespace cpu
}  // namespace stepfuse
