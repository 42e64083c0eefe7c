#include "ops/quantize/conv_rot_reference.h"

namespace stepfuse::test {
namespace {

// The definition is in fp32, so unlike the other references, this one is too.
void RotateRuns(std::vector<float>& v) {
  for (const size_t s : {1, 4, 16, 64}) {
    for (size_t first = 0; first < v.size(); first += 4 * s) {
      for (size_t i = first; i < first + s; ++i) {
        const float a = v[i], b = v[i + s], c = v[i + 2 * s], d = v[i + 3 * s];
        v[i] = 0.5F * (((a + b) + c) - d);
        v[i + s] = 0.5F * (((a + b) - c) + d);
        v[i + 2 * s] = 0.5F * (((a - b) + c) + d);
        v[i + 3 * s] = 0.5F * (((-a + b) + c) + d);
      }
    }
  }
}

}  // namespace

double LargestFinite(Dtype dtype) { return Decode(dtype, Encode(dtype, kInfinity) - 1); }

Quantized QuantizeRows(Dtype dtype, const Values& x, int64_t rows) {
  Quantized result;
  result.q.reserve(x.size());
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t width = std::ssize(x) / rows;
    std::vector<float> v(x.begin() + row * width, x.begin() + (row + 1) * width);
    RotateRuns(v);
    float amax = 0;
    for (const float value : v) {
      if (std::abs(value) > amax) amax = std::abs(value);
    }
    const float scale =
        std::max(std::min<float>(amax, LargestFinite(dtype)) * (1.0F / 127), 1e-30F);
    result.scales.push_back(scale);
    const double divisor = Round(dtype, scale);
    for (const float value : v) {
      // float64 has over twice the digits of any T, so rounding its quotient again does no harm.
      const double quotient = Round(dtype, Round(dtype, value) / divisor);
      result.q.push_back(std::isnan(quotient) ? -128
                                              : std::clamp(std::rint(quotient), -128.0, 127.0));
    }
  }
  return result;
}

std::vector<uint32_t> DequantizeRows(Dtype dtype, const Quantized& quantized) {
  const uint32_t nan = dtype == kF32 ? 0x7fffffff : 0x7fff;
  std::vector<uint32_t> bits;
  bits.reserve(quantized.q.size());
  for (size_t row = 0; row < quantized.scales.size(); ++row) {
    std::vector<float> v(quantized.q.size() / quantized.scales.size());
    for (size_t j = 0; j < v.size(); ++j) {
      v[j] = static_cast<float>(quantized.q[row * v.size() + j] * quantized.scales[row]);
    }
    RotateRuns(v);
    for (const float value : v) bits.push_back(std::isnan(value) ? nan : Encode(dtype, value));
  }
  return bits;
}

}  // namespace stepfuse::test
