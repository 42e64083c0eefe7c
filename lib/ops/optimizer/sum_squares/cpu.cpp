#include <array>

#include "cpu/loops.h"
#include "ops/optimizer/sum_squares/op.h"

namespace stepfuse {

void run(CpuCall /*call*/, const SumSquares& op) {
  const auto [sum] = cpu::sum<1>(op.count, [&](int64_t i) {
    const double value = op.x.get(i);
    return std::array{value * value};
  });
  op.write(sum);
}

}  // namespace stepfuse
