#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/tensor/fill/op.h"

namespace stepfuse {

void run(CpuCall /*call*/, const Fill& op) {
  cpu::for_each_run(op.layout, [&](const auto& operands, int64_t first, int64_t count) {
    const Values& out = operands[0];
    if (op.fills_floats()) {
      cpu::store(out, count, [&](int64_t i) { return op.value(first + i); });
    } else {
      for (int64_t i = 0; i < count; ++i) out.set_integer(i, op.integer_value);
    }
  });
}

}  // namespace stepfuse
