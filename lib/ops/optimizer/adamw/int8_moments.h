// The 8-bit form of AdamW's moments, which optimizer.h specifies.
//
// v is a float with five bits of exponent and three of mantissa, so the gradients of a block may
// differ 50,000-fold. Its scale is a power of two, so a new scale moves no value. On a grid that
// followed the block's maximum, every step would round v afresh, and with beta2 = 0.999 that noise
// would build up for a thousand steps.
//
// m is kept as m / sqrt(v), which is of one size throughout a block, and so suits even steps. Its
// rounding then changes each element's update by as little, however small that element's gradients.
#pragma once

#include "ops/optimizer/adamw/op.h"

namespace stepfuse::int8_moments {

inline constexpr int kBlockSize = STEPFUSE_ADAMW_BLOCK_SIZE;

// In a float's bits.
inline constexpr int kDroppedBits = 20;
inline constexpr uint32_t kStepOfV = 1U << kDroppedBits;
inline constexpr uint32_t kOctave = 1U << 23;

struct Scales {
  float m;
  float v;
};

// On the GPU these take a denormal for 0, which saves four instructions. No stored v is denormal.
STEPFUSE_HOST_DEVICE float root(float v) {
#ifdef __CUDA_ARCH__
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
#else
  return std::sqrt(v);
#endif
}

STEPFUSE_HOST_DEVICE float inverse_root(float v) {
#ifdef __CUDA_ARCH__
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
#else
  return 1 / std::sqrt(v);
#endif
}

STEPFUSE_HOST_DEVICE AdamW::Element decoded(float weight, int m_code, int v_code, Scales scales) {
  const float v = scales.v * bit_cast<float>(bit_cast<uint32_t>(1.0F) + v_code * kStepOfV);
  return {weight, scales.m * static_cast<float>(m_code) * root(v), v};
}

// Encodes the v of one block.
class SecondMoments {
 public:
  // `largest` is NaN if any v is.
  STEPFUSE_HOST_DEVICE explicit SecondMoments(float largest) {
    const uint32_t rounded_up = bit_cast<uint32_t>(std::fmax(largest, 0x1p-95F)) + (kStepOfV - 1);
    scale_bits_ = (rounded_up & ~(kOctave - 1)) - 15 * kOctave;
    finite_ = largest <= 0x1.ep127F;
  }

  STEPFUSE_HOST_DEVICE float scale() const { return finite_ ? bit_cast<float>(scale_bits_) : kNaN; }

  // The value to store.
  STEPFUSE_HOST_DEVICE float rounded(float v, uint16_t noise) const {
    const float least = bit_cast<float>(scale_bits_ - 16 * kOctave);
    // The 1 fills the four bits that the noise lacks, so that the fraction's mean is a half.
    const uint32_t fraction = noise * (AdamW::kNoiseMultipleOfV << 16 | 1);
    const uint32_t bits =
        bit_cast<uint32_t>(std::fmax(v, least)) + (fraction >> (32 - kDroppedBits));
    return bit_cast<float>(bits & ~(kStepOfV - 1));
  }

  // Codes are returned in the second byte, where both moments can put them for free.
  STEPFUSE_HOST_DEVICE uint32_t code(float stored_v) const {
    constexpr int kShift = kDroppedBits - 8;
    return (bit_cast<uint32_t>(stored_v) >> kShift) - (scale_bits_ >> kShift);
  }

 private:
  uint32_t scale_bits_;
  bool finite_;
};

// Encodes the ratios m / sqrt(stored v) of one block.
class FirstMoments {
 public:
  // `largest` is the largest magnitude, or NaN if any ratio is.
  STEPFUSE_HOST_DEVICE explicit FirstMoments(float largest)
      : scale_(largest < kInfinity ? std::fmax(largest, 0x1p-100F) * (1.0F / 127) : kNaN),
        inverse_(fast_reciprocal(scale_)) {}

  STEPFUSE_HOST_DEVICE float scale() const { return scale_; }

  STEPFUSE_HOST_DEVICE uint32_t code(float ratio, uint16_t noise) const {
    // Floats near this are 2^-8 apart, so the sum's low 16 bits are a signed fixed-point number.
    constexpr float kFixedPoint = 0x1.8p15F;
    const uint32_t fraction = noise * (AdamW::kNoiseMultipleOfM << 16);
    return bit_cast<uint32_t>(ratio * inverse_ + kFixedPoint) + (fraction >> 24);
  }

 private:
  float scale_;
  float inverse_;
};

STEPFUSE_HOST_DEVICE int8_t byte_of(uint32_t code) { return static_cast<int8_t>(code >> 8); }

}  // namespace stepfuse::int8_moments
