#include <algorithm>
#include <numeric>

#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/attention/sparsemax/op.h"

namespace stepfuse {
namespace {

// NaN if any value is.
float largest_of(const cpu::Floats& values) {
  float largest = -kInfinity;
  for (const float value : values) {
    if (value > largest || std::isnan(value)) largest = value;
  }
  return largest;
}

double threshold(cpu::Floats support, double tau) {
  const auto drop = [&] { return std::erase_if(support, [&](float z) { return z <= tau; }) > 0; };
  drop();
  do {
    const double sum = std::accumulate(support.begin(), support.end(), 0.0);
    tau = (sum - 1) / static_cast<double>(support.size());
  } while (drop());
  return tau;
}

}  // namespace

void run(CpuCall /*call*/, const SparsemaxForward& op) {
  cpu::for_each_row(op.rows, op.width, [&](int64_t row) {
    auto z = cpu::load(op.x[row], op.visible(row));
    const float largest = largest_of(z);
    if (!std::isfinite(largest)) return cpu::store(op.y[row], cpu::Floats(op.width, kNaN));
    const float origin = sparsemax_origin(largest);
    for (float& value : z) value -= origin;
    const double tau = threshold(z, largest - origin - 1.0);
    z.resize(op.width, -kInfinity);
    cpu::store(op.y[row], op.width, [&](int64_t i) { return std::max(z[i] - tau, 0.0); });
  });
}

void run(CpuCall /*call*/, const SparsemaxBackward& op) {
  if (!op.dx) return;
  cpu::for_each_row(op.rows, op.width, [&](int64_t row) {
    const auto y = cpu::load(op.y[row], op.width);
    const auto dy = cpu::load(op.dy[row], op.width);
    double sum = 0;
    double count = 0;
    for (int64_t i = 0; i < op.width; ++i) {
      if (y[i] > 0) {
        sum += dy[i];
        ++count;
      }
    }
    cpu::store(op.dx[row], op.width,
               [&](int64_t i) { return y[i] <= 0 ? 0 : dy[i] - sum / count; });
  });
}

}  // namespace stepfuse
