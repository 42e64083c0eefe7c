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

  // Leaves values that storing will not round again, where the rounding is stochastic.
  STEPFUSE_HOST_DEVICE void update(const Coefficients& c, int64_t index, float grad, float& weight,
                                   float& m, float& v) const {
    const float g = grad * c.grad_factor;
    m = beta1.value * m + beta1.complement * g;
    v = beta2.value * v + beta2.complement * g * g;
    const float direction = m * fast_reciprocal(fast_sqrt(v) * c.second_correction + eps);
    weight -= c.decay * weight + c.step_size * direction;

    const uint64_t noise = random_bits(c.key, first_index + index);
    if (layout.operands[kWeight].dtype == DType::kBF16) {
      weight = round_to_bf16_stochastically(weight, noise);
    }
    if (layout.operands[kExpAvg].dtype == DType::kBF16) {
      m = round_to_bf16_stochastically(m, noise >> 16);
      v = round_to_bf16_stochastically(v, noise >> 32);
    }
  }
};

void run(CpuCall call, const AdamW& op);
void run(CudaCall call, const AdamW& op);

}  // namespace stepfuse
