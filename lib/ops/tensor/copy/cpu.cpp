#include <cstring>

#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/tensor/copy/op.h"

namespace stepfuse {

void run(CpuCall /*call*/, const Copy& op) {
  cpu::for_each_run(op.layout, [&](const auto& operands, int64_t /*first*/, int64_t count) {
    const auto& [x, out] = operands;
    if (op.casts()) return cpu::store(out, cpu::load(x, count));
    const int64_t adjacent = x.stride == 1 && out.stride == 1 ? count : 1;
    for (int64_t i = 0; i < count; i += adjacent) {
      std::memmove(out.from(i).data, x.from(i).data, adjacent * size_of(x.dtype));
    }
  });
}

}  // namespace stepfuse
