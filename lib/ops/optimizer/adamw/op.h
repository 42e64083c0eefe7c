#pragma once

#include <stepfuse/optimizer.h>

#include <cmath>

#include "core/arguments.h"
#include "core/call.h"
#include "core/layout.h"
#include "core/random.h"

namespace stepfuse {

struct AdamW {
  // kWeight is what gets updated: the master weight if there is one, and then kRounded is param.
  enum Operand { kWeight, kGrad, kExpAvg, kExpAvgSq, kRounded, kOperands };

  // A beta in the forms that fp32 needs, each rounded from the double.
  struct Beta {
    float value;
    float complement;
    float log;
  };

  Layout<kOperands> layout;
  Values exp_avg_scale;  // these two are given with I8 moments
  Values exp_avg_sq_scale;
  Scalar lr;
  Scalar step;
  Scalar grad_factor;
  Scalar skip;
  Beta beta1{};
  Beta beta2{};
  float eps = 0;
  float weight_decay = 0;
  uint64_t key = 0;
  uint64_t first_index = 0;
  bool follows_param = false;

  static stepfuse_adamw_args defaults();
  static AdamW parse(const stepfuse_adamw_args& args, Arguments& check);

  // What is the same for every element of one step.
  struct Coefficients {
    bool skip;
    float grad_factor;
    float decay;
    float step_size;
    float second_correction;
    uint64_t key;
  };

  STEPFUSE_HOST_DEVICE Coefficients coefficients() const {
    const float count = step.get();
    const float rate = lr.get();
    return {skip.get() != 0,
            grad_factor.get(),
            rate * weight_decay,
            rate * fast_reciprocal(-expm1f(count * beta1.log)),
            fast_reciprocal(fast_sqrt(-expm1f(count * beta2.log))),
            random_bits(key, static_cast<uint64_t>(count))};
  }

  // Hashing would take a third of the GPU's instructions, so four neighbours share one hash, and
  // each takes 16 of its bits. `place` is first_index + the element's index, and `later` counts
  // hashes on from that element's.
  static constexpr int kNoiseShares = 4;
  STEPFUSE_HOST_DEVICE static uint64_t shared_noise(const Coefficients& c, uint64_t place,
                                                    int later = 0) {
    return random_bits(c.key, place / kNoiseShares + later);
  }
  STEPFUSE_HOST_DEVICE static uint16_t share_of(uint64_t noise, uint64_t place) {
    return static_cast<uint16_t>(noise >> (place % kNoiseShares * 16));
  }

  struct Element {
    float weight;
    float m;
    float v;
  };

  // A param that is not its master, rounded, has been written to since the last step.
  STEPFUSE_HOST_DEVICE float followed(float master, float param) const {
    return round_to(layout.operands[kRounded].dtype, master) == param ? master : param;
  }

  template <float (*kSqrt)(float) = fast_sqrt>
  STEPFUSE_HOST_DEVICE Element updated(const Coefficients& c, Element old, float grad) const {
    const float g = grad * c.grad_factor;
    const float m = beta1.value * old.m + beta1.complement * g;
    const float v = beta2.value * old.v + beta2.complement * g * g;
    const float direction = m * fast_reciprocal(kSqrt(v) * c.second_correction + eps);
    return {old.weight - (c.decay * old.weight + c.step_size * direction), m, v};
  }

  constexpr bool rounds_weight() const { return layout.operands[kWeight].dtype == DType::kBF16; }
  constexpr bool rounds_moments() const { return layout.operands[kExpAvg].dtype == DType::kBF16; }

  // An odd multiple of 16 uniform bits is uniform too, and these two leave the three roundings
  // uncorrelated.
  static constexpr uint32_t kNoiseMultipleOfM = 0x9e37;
  static constexpr uint32_t kNoiseMultipleOfV = 0x6a09;

  // Values that storing as floats will not round again.
  STEPFUSE_HOST_DEVICE static Element rounded(Element exact, uint16_t noise, bool weight,
                                              bool moments) {
    const auto round = [noise](float value, uint32_t multiple) {
      return round_to_bf16_stochastically(value, (noise * (multiple << 16)) >> 16);
    };
    return {weight ? round(exact.weight, 1) : exact.weight,
            moments ? round(exact.m, kNoiseMultipleOfM) : exact.m,
            moments ? round(exact.v, kNoiseMultipleOfV) : exact.v};
  }
};

void run(CpuCall call, const AdamW& op);
void run(CudaCall call, const AdamW& op);
void run_with_int8_moments(CudaCall call, const AdamW& op);

}  // namespace stepfuse
