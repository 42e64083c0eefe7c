#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/tensor/scale_add/op.h"

namespace stepfuse {

void run(CpuCall /*call*/, const ScaleAdd& op) {
  const float alpha = op.alpha.get();
  const float beta = op.beta.get();
  cpu::for_each_run(op.layout, [&](const auto& operands, int64_t first, int64_t count) {
    const auto x = cpu::load(operands[ScaleAdd::kX], count);
    const auto y = cpu::load(operands[ScaleAdd::kY], count);
    cpu::store(operands[ScaleAdd::kOut], count,
               [&](int64_t i) { return op.combine(alpha * x[i], beta, y[i], first + i); });
  });
}

}  // namespace stepfuse
