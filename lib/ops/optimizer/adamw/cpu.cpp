#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/optimizer/adamw/op.h"

namespace stepfuse {

void run(CpuCall /*call*/, const AdamW& op) {
  const AdamW::Coefficients coefficients = op.coefficients();
  if (coefficients.skip) return;
  cpu::for_each_run(op.layout, [&](const auto& operands, int64_t first, int64_t count) {
    const auto grad = cpu::load(operands[AdamW::kGrad], count);
    auto weight = cpu::load(operands[AdamW::kWeight], count);
    auto m = cpu::load(operands[AdamW::kExpAvg], count);
    auto v = cpu::load(operands[AdamW::kExpAvgSq], count);
    if (op.follows_param) {
      const auto param = cpu::load(operands[AdamW::kRounded], count);
      for (int64_t i = 0; i < count; ++i) weight[i] = op.followed(weight[i], param[i]);
    }
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t place = op.first_index + first + i;
      const AdamW::Element next =
          AdamW::rounded(op.updated(coefficients, {weight[i], m[i], v[i]}, grad[i]),
                         AdamW::share_of(AdamW::shared_noise(coefficients, place), place),
                         op.rounds_weight(), op.rounds_moments());
      weight[i] = next.weight;
      m[i] = next.m;
      v[i] = next.v;
    }
    cpu::store(operands[AdamW::kWeight], weight);
    cpu::store(operands[AdamW::kRounded], weight);
    cpu::store(operands[AdamW::kExpAvg], m);
    cpu::store(operands[AdamW::kExpAvgSq], v);
  });
}

}  // namespace stepfuse
