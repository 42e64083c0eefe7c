#include <cmath>

#include "core/log_sum_exp.h"
#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/attention/softmax/op.h"

namespace stepfuse {

void run(CpuCall /*call*/, const SoftmaxForward& op) {
  cpu::for_each_row(op.rows, op.width, [&](int64_t row) {
    auto z = cpu::load(op.x[row], op.visible(row));
    for (float& value : z) value *= op.scale;
    const LogSumExp lse = LogSumExp::of(z);
    const float log_sum = std::log(lse.sum);
    z.resize(op.width, -kInfinity);
    cpu::store(op.y[row], op.width, [&](int64_t i) {
      return op.log ? z[i] - lse.max - log_sum : std::exp(z[i] - lse.max) / lse.sum;
    });
  });
}

void run(CpuCall /*call*/, const SoftmaxBackward& op) {
  if (!op.dx) return;
  cpu::for_each_row(op.rows, op.width, [&](int64_t row) {
    const int64_t visible = op.visible(row);
    const auto y = cpu::load(op.y[row], visible);
    const auto dy = cpu::load(op.dy[row], visible);
    double sum = 0;
    for (int64_t i = 0; i < visible; ++i) sum += op.log ? dy[i] : dy[i] * y[i];
    cpu::store(op.dx[row], op.width, [&](int64_t i) {
      if (i >= visible) return 0.0;
      return op.scale * (op.log ? dy[i] - std::exp(y[i]) * sum : y[i] * (dy[i] - sum));
    });
  });
}

}  // namespace stepfuse
