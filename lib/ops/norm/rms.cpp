#include "ops/norm/rms.h"

#include <cmath>

namespace stepfuse {

RmsGain RmsGain::parse(const Tensor& weight, const Tensor& x, double offset,
                       stepfuse_norm_rounding rounding) {
  RmsGain gain;
  gain.weight = weight ? weight.parameter_of(x).shaped({x.width()}).dense() : Values{};
  gain.offset = real("weight_offset", offset);
  gain.llama_rounding = integer("rounding", rounding, STEPFUSE_NORM_ROUND_ONCE,
                                STEPFUSE_NORM_ROUND_LLAMA) == STEPFUSE_NORM_ROUND_LLAMA;
  return gain;
}

namespace cpu {

float reciprocal_rms(const Floats& x, float eps) {
  double squares = 0;
  for (const double value : x) squares += value * value;
  return static_cast<float>(1 / std::sqrt(squares / static_cast<double>(x.size()) + eps));
}

RmsRows::RmsRows(const RmsGain& gain, DType dtype, int64_t width)
    : gain_(load(gain.weight, width, 1)),
      intermediate_dtype_(gain.llama_rounding ? dtype : DType::kF32) {
  if (!gain.weight) return;
  for (float& value : gain_) value += gain.offset;
}

Floats RmsRows::forward(const Floats& x, float rstd) const {
  Floats y(x.size());
  for (size_t i = 0; i < x.size(); ++i) y[i] = normalized(x[i], rstd) * gain_[i];
  return y;
}

Floats RmsRows::backward(const Floats& dy, const Floats& x, float rstd,
                         std::span<double> dweight) const {
  double dot = 0;
  for (size_t i = 0; i < x.size(); ++i) dot += dy[i] * gain_[i] * (x[i] * rstd);
  const auto mean = static_cast<float>(dot / static_cast<double>(x.size()));
  Floats dx(x.size());
  for (size_t i = 0; i < x.size(); ++i) dx[i] = rstd * (dy[i] * gain_[i] - x[i] * rstd * mean);
  for (size_t i = 0; i < dweight.size(); ++i) dweight[i] += dy[i] * normalized(x[i], rstd);
  return dx;
}

}  // namespace cpu
}  // namespace stepfuse
