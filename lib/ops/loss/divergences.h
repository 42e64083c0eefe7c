// One element of each divergence.
//
// A divergence's options pick a form, which is a function from x and the target to a
// DivergenceElement. with_form(body) calls body(form), so that loops over elements go inside the
// choice. What a caller does not use of an element is never computed.
//
// A GPU's fast logarithm is a little biased, which a sum of small differences makes large. Precise
// forms avoid it. On 16-bit inputs there is neither time nor need for them.
#pragma once

#include <cmath>
#include <numbers>

#include "core/arithmetic.h"

namespace stepfuse {

struct DivergenceElement {
  float loss;
  float dx;
  float dtarget;
};

struct KlDiv {
  bool log_target = false;

  template <bool kIsPrecise>
  struct OfProbability {
    STEPFUSE_HOST_DEVICE DivergenceElement operator()(float x, float p) const {
      const float log_ratio = (kIsPrecise ? logf(p) : fast_log(p)) - x;
      return {p == 0 ? 0 : p * log_ratio, -p, p == 0 ? 0 : log_ratio + 1};
    }
  };

  struct OfLogarithm {
    STEPFUSE_HOST_DEVICE DivergenceElement operator()(float x, float log_p) const {
      const float p = fast_exp(log_p);
      const float loss = p == 0 ? 0 : p * (log_p - x);
      return {loss, -p, loss + p};
    }
  };

  template <bool kIsPrecise = true, class Body>
  STEPFUSE_HOST_DEVICE auto with_form(const Body& body) const {
    return log_target ? body(OfLogarithm{}) : body(OfProbability<kIsPrecise>{});
  }

  constexpr bool dx_reads_x() const { return false; }
};

class Jsd {
 public:
  Jsd() = default;
  explicit Jsd(double beta)
      : kind_(beta == 0 ? kForwardKl : (beta == 1 ? kReverseKl : kMixed)),
        mixed_{static_cast<float>(std::log2(beta)), static_cast<float>(std::log2(1 - beta))},
        precisely_mixed_{Share::of(beta), Share::of(1 - beta)} {}

  template <bool kIsPrecise = true, class Body>
  STEPFUSE_HOST_DEVICE auto with_form(const Body& body) const {
    if (kind_ == kMixed) {
      if constexpr (kIsPrecise)
        return body(precisely_mixed_);
      else
        return body(mixed_);
    }
    return kind_ == kForwardKl ? body(KlDiv::OfLogarithm{}) : body(ReverseKl{});
  }

  constexpr bool dx_reads_x() const { return kind_ != kForwardKl; }

  struct ReverseKl {
    STEPFUSE_HOST_DEVICE DivergenceElement operator()(float x, float target) const {
      const DivergenceElement swapped = KlDiv::OfLogarithm{}(target, x);
      return {swapped.loss, swapped.dtarget, swapped.dx};
    }
  };

  // Three special-function results an element, where an H200 has time for three and a half while it
  // reads a 16-bit pair. Working in base 2 lets the shares join the exponents at no cost.
  struct Mixed {
    float log2_target_share;
    float log2_x_share;

    STEPFUSE_HOST_DEVICE DivergenceElement operator()(float x, float target) const {
      const float p = power_of_2(target * kLog2E + log2_target_share);
      const float q = power_of_2(x * kLog2E + log2_x_share);
      // The mixture underflows only where both p and q have, and then its logarithm goes unused.
      const float log_m = logarithm_2(p + q) * kLn2;
      const float dx = q == 0 ? 0 : q * (x - log_m);
      const float dtarget = p == 0 ? 0 : p * (target - log_m);
      return {dx + dtarget, dx, dtarget};
    }
  };

  // As two floats, so that the two shares sum to 1.
  struct Share {
    float high;
    float low;

    static Share of(double value) {
      const auto high = static_cast<float>(value);
      return {high, static_cast<float>(value - high)};
    }
  };

  // Measures the mixture from the larger probability, so that no large logarithms cancel.
  struct PreciselyMixed {
    Share of_target;
    Share of_x;

    STEPFUSE_HOST_DEVICE DivergenceElement operator()(float x, float target) const {
      const bool target_leads = target > x;
      const Share leader = target_leads ? of_target : of_x;
      const Share other = target_leads ? of_x : of_target;
      const float gap = -fabsf(target - x);
      const float ratio = expf(gap);
      const float log_m =
          logf(leader.high + fmaf(other.high, ratio, fmaf(other.low, ratio, leader.low)));
      const float p = of_target.high * fast_exp(target);
      const float q = of_x.high * fast_exp(x);
      const float dx = q == 0 ? 0 : q * ((target_leads ? gap : 0) - log_m);
      const float dtarget = p == 0 ? 0 : p * ((target_leads ? 0 : gap) - log_m);
      return {dx + dtarget, dx, dtarget};
    }
  };

 private:
  enum Kind { kForwardKl, kMixed, kReverseKl };
  static constexpr float kLog2E = std::numbers::log2e_v<float>;
  static constexpr float kLn2 = std::numbers::ln2_v<float>;

  // On the GPU each is one instruction: the first gives no denormals, and the second takes none.

  STEPFUSE_HOST_DEVICE static float power_of_2(float value) {
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
#else
    return std::exp2(value);
#endif
  }

  STEPFUSE_HOST_DEVICE static float logarithm_2(float value) {
#ifdef __CUDA_ARCH__
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
#else
    return std::log2(value);
#endif
  }

  Kind kind_ = kForwardKl;
  Mixed mixed_{};
  PreciselyMixed precisely_mixed_{};
};

struct Tvd {
  STEPFUSE_HOST_DEVICE DivergenceElement operator()(float x, float target) const {
    const float difference = x - target;
    // A tie's 0 and a NaN pass through.
    const float slope = fabsf(difference) > 0 ? copysignf(0.5F, difference) : difference;
    return {0.5F * fabsf(difference), slope, -slope};
  }

  template <bool kIsPrecise = true, class Body>
  STEPFUSE_HOST_DEVICE auto with_form(const Body& body) const {
    return body(*this);
  }

  constexpr bool dx_reads_x() const { return true; }
};

}  // namespace stepfuse
