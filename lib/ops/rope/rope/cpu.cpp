#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/rope/rope/op.h"

namespace stepfuse {

void run(CpuCall /*call*/, const Rope& op) {
  const int64_t head_dim = op.rotary.head_dim;
  for (const Rope::Side& side : op.sides) {
    if (side.out.count == 0) continue;
    cpu::for_each_row(op.rotary.tokens(), side.out.count * head_dim, [&](int64_t token) {
      const cpu::Rotation rotate(op.rotary, token, op.direction);
      for (int64_t head = 0; head < side.out.count; ++head) {
        cpu::store(side.out.at(rotate.token(), head),
                   rotate(cpu::load(side.in.at(rotate.token(), head), head_dim)));
      }
    });
  }
}

}  // namespace stepfuse
