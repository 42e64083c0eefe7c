// Gemma's soft cap on logits.
#pragma once

#include "core/arithmetic.h"

namespace stepfuse {

class Softcap {
 public:
  Softcap() = default;
  // A cap of 0 is none.
  explicit Softcap(float cap) : cap_(cap), inverse_(cap > 0 ? 1 / cap : 0) {}

  constexpr explicit operator bool() const { return cap_ > 0; }

  STEPFUSE_HOST_DEVICE float operator()(float logit) const {
    return *this ? cap_ * tanhf(logit * inverse_) : logit;
  }

  // The derivative, from the result.
  STEPFUSE_HOST_DEVICE float slope(float capped) const {
    return *this ? 1 - (capped * inverse_) * (capped * inverse_) : 1;
  }

 private:
  float cap_ = 0;
  float inverse_ = 0;
};

}  // namespace stepfuse
