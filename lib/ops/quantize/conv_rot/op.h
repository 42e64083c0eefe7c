// ConvRot256 and INT8 quantisation. Each rounding here is part of the definition.
#pragma once

#include <stepfuse/quantize.h>

#include <cmath>
#include <type_traits>

#include "core/arguments.h"
#include "core/call.h"
#include "ops/quantize/rotation.h"

namespace stepfuse {

struct ConvRot {
  int64_t rows = 0;
  int64_t width = 0;
  Rows x;
  Rows q;
  Values scale;
};

struct ConvRotQuantize : ConvRot {
  static stepfuse_conv_rot_quantize_args defaults() { return {}; }
  static ConvRotQuantize parse(const stepfuse_conv_rot_quantize_args& args, Arguments& check);
};

struct ConvRotDequantize : ConvRot {
  static stepfuse_conv_rot_dequantize_args defaults() { return {}; }
  static ConvRotDequantize parse(const stepfuse_conv_rot_dequantize_args& args, Arguments& check);
};

template <class T>
STEPFUSE_HOST_DEVICE float quantization_scale(float amax) {
  constexpr float kLargest = std::is_same_v<T, F16>    ? 65504.0F
                             : std::is_same_v<T, BF16> ? 0x1.fep127F
                                                       : std::numeric_limits<float>::max();
  return std::fmax(std::fmin(amax, kLargest) * (1.0F / 127), 1e-30F);
}

// What is rounded to an integer. NaN becomes the least.
template <class T>
STEPFUSE_HOST_DEVICE float quantization_ratio(float value, float scale) {
  const auto round = [](float exact) { return widen(narrow<T>(exact)); };
  return std::fmin(std::fmax(round(round(value) / round(scale)), -128.0F), 127.0F);
}

// Processors differ in the NaN that they make.
STEPFUSE_HOST_DEVICE float with_canonical_nan(float value) {
  return std::isnan(value) ? bit_cast<float>(0x7fffffffU) : value;
}

void run(CpuCall call, const ConvRotQuantize& op);
void run(CpuCall call, const ConvRotDequantize& op);
void run(CudaCall call, const ConvRotQuantize& op);
void run(CudaCall call, const ConvRotDequantize& op);

}  // namespace stepfuse
