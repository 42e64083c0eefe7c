#include <array>

#include "cpu/loops.h"
#include "ops/optimizer/clip_factor/op.h"

namespace stepfuse {

void run(CpuCall /*call*/, const ClipFactor& op) {
  op.write(cpu::sum<1>(op.count, [&](int64_t i) { return std::array{op.sum_squares.get(i)}; })[0]);
}

}  // namespace stepfuse
