// The two FP8 formats, converted in software.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/dtype.h"

namespace stepfuse {

struct Fp8Format {
  static constexpr uint8_t kSignBit = 0x80;
  static constexpr uint8_t kNaNBits = 0x7f;

  int mantissa_bits;
  int least_exponent;  // of a normal value
  float largest;
  // Between one scale and the next. E5M2 has range to spare, and a delayed scale is more often
  // right when scales are coarse.
  int scale_octaves;

  static constexpr Fp8Format of(DType dtype) {
    return dtype == DType::kE4M3 ? Fp8Format{3, -6, 448, 1} : Fp8Format{2, -14, 57344, 4};
  }

  STEPFUSE_HOST_DEVICE float scale_for(float amax) const {
    constexpr uint32_t kOctave = 1U << 23;  // in a float's bits
    if (!(std::fabs(amax) < kInfinity)) return kNaN;
    // Only an exact quotient can be a power of two, so its rounding does no harm.
    const float least = std::fmax(std::fabs(amax) / largest, 0x1p-100F);
    // One more octave makes the exponent's bias 128, which every step divides.
    const uint32_t step = scale_octaves * kOctave;
    return bit_cast<float>(((bit_cast<uint32_t>(least) + kOctave + step - 1) & ~(step - 1)) -
                           kOctave);
  }

  // To nearest even, and saturating.
  uint8_t narrow(float value) const {
    if (std::isnan(value)) return kNaNBits;
    const float magnitude = std::fmin(std::fabs(value), largest);
    const int exponent = std::ilogb(std::fmax(magnitude, std::ldexp(1.0F, least_exponent)));
    // Counting steps from the exponent's start lets a carry, and a denormal, take care of itself.
    const auto steps =
        static_cast<int>(std::nearbyint(std::ldexp(magnitude, mantissa_bits - exponent)));
    const int bits = ((exponent - least_exponent) << mantissa_bits) + steps;
    return static_cast<uint8_t>(std::signbit(value) ? bits | kSignBit : bits);
  }

  float widen(uint8_t bits) const {
    const int code = bits & ~kSignBit;
    const int octaves = code >> mantissa_bits > 0 ? (code >> mantissa_bits) - 1 : 0;
    const int steps = code - (octaves << mantissa_bits);
    float magnitude =
        std::ldexp(static_cast<float>(steps), least_exponent + octaves - mantissa_bits);
    // Of the codes beyond the largest value, only E5M2's first is a power of two: its infinity.
    if (magnitude > largest) magnitude = steps == 1 << mantissa_bits ? kInfinity : kNaN;
    return (bits & kSignBit) != 0 ? -magnitude : magnitude;
  }
};

}  // namespace stepfuse
