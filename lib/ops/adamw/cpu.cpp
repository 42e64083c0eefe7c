#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/adamw/op.h"

namespace stepfuse {

void run(CpuCall /*call*/, const AdamW& op) {
  const AdamW::Coefficients coefficients = op.coefficients();
  if (coefficients.skip) return;
  cpu::for_each_run(op.layout, [&](const auto& operands, int64_t first, int64_t count) {
    const auto grad = cpu::load(operands[AdamW::kGrad], count);
    auto weight = cpu::load(operands[AdamW::kWeight], count);
    auto m = cpu::load(operands[AdamW::kExpAvg], count);
    auto v = cpu::load(operands[AdamW::kExpAvgSq], count);
    for (int64_t i = 0; i < count; ++i) {
      op.update(coefficients, first + i, grad[i], weight[i], m[i], v[i]);
    }
    cpu::store(operands[AdamW::kWeight], weight);
    cpu::store(operands[AdamW::kRounded], weight);
    cpu::store(operands[AdamW::kExpAvg], m);
    cpu::store(operands[AdamW::kExpAvgSq], v);
  });
}

}  // namespace stepfuse
