#include <numeric>

#include "cpu/abs_max.h"
#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/norm/norm/op.h"

namespace stepfuse {
namespace {

void subtract(cpu::Floats& values, double term) {
  for (float& value : values) value = static_cast<float>(value - term);
}

class BackwardPass {
 public:
  // A sample's sums lie side by side, in this order.
  enum Sum { kDweight, kDbias, kDscale, kDshift, kSums };

  explicit BackwardPass(const NormBackward& op)
      : op_(op), norm_(op.gain, op.dy.dtype, op.width), bias_(cpu::load(op.bias, op.width)) {}

  std::span<double> part(std::span<double> sums, Sum sum) const {
    return sums.subspan(sum * op_.width, op_.width);
  }

  std::vector<double> run_sample(int64_t sample) const {
    const int64_t rows = op_.modulation.sample_rows;
    const auto factors = cpu::modulation_factors(op_.modulation, sample, op_.width);
    return cpu::sum_over_rows(rows, kSums * op_.width, [&](int64_t row, std::span<double> sums) {
      run_row(sample * rows + row, factors, sums);
    });
  }

 private:
  void run_row(int64_t row, const cpu::Floats& factors, std::span<double> sums) const {
    const int64_t width = op_.width;
    const float rstd = op_.rstd.get_or(row, 1);
    auto x = cpu::load(op_.x[row], width);
    if (op_.mean) subtract(x, op_.mean.get(row));

    auto dy = cpu::load(op_.dy[row], width);
    if (op_.is_modulated()) {
      const auto gained = norm_.forward(x, rstd);
      for (int64_t i = 0; i < width; ++i) {
        part(sums, kDscale)[i] += dy[i] * (gained[i] + bias_[i]);
        part(sums, kDshift)[i] += dy[i];
        dy[i] *= factors[i];
      }
    }
    for (int64_t i = 0; op_.dbias && i < width; ++i) part(sums, kDbias)[i] += dy[i];

    const auto dx = input_gradient(dy, x, rstd, part(sums, kDweight));
    const auto dsum = cpu::load(op_.dsum[row], width);
    cpu::store(op_.dx[row], width, [&](int64_t i) { return dx[i] + dsum[i]; });
  }

  cpu::Floats input_gradient(const cpu::Floats& dn, const cpu::Floats& x, float rstd,
                             std::span<double> dweight) const {
    const cpu::Floats& gain = norm_.gain();
    if (op_.kind == NormKind::kNone) {
      cpu::Floats dx(dn.size());
      for (size_t i = 0; i < dx.size(); ++i) {
        dx[i] = dn[i] * gain[i];
        dweight[i] += dn[i] * x[i];
      }
      return dx;
    }
    cpu::Floats dx = norm_.backward(dn, x, rstd, dweight);
    if (op_.kind == NormKind::kLayer) {
      const double sum = std::inner_product(dn.begin(), dn.end(), gain.begin(), 0.0);
      subtract(dx, rstd * sum / static_cast<double>(op_.width));
    }
    return dx;
  }

  const NormBackward& op_;
  cpu::RmsRows norm_;
  cpu::Floats bias_;
};

}  // namespace

void run(CpuCall /*call*/, const NormForward& op) {
  const cpu::RmsRows norm(op.gain, op.x.dtype, op.width);
  const auto bias = cpu::load(op.bias, op.width);
  cpu::for_each_row(op.rows, op.width, [&](int64_t row) {
    auto s = cpu::load(op.x[row], op.width);
    if (op.residual) {
      const auto residual = cpu::load(op.residual[row], op.width);
      for (int64_t i = 0; i < op.width; ++i) s[i] = round_to(op.x.dtype, s[i] + residual[i]);
      cpu::store(op.sum[row], s);
    }
    if (op.kind == NormKind::kLayer) {
      const double mean = std::accumulate(s.begin(), s.end(), 0.0) / static_cast<double>(op.width);
      op.mean.set(row, static_cast<float>(mean));
      subtract(s, mean);
    }
    const float rstd = cpu::reciprocal_rms(s, op.eps);
    op.rstd.set(row, rstd);
    auto n = norm.forward(s, rstd);
    for (int64_t i = 0; op.bias && i < op.width; ++i) n[i] += bias[i];
    cpu::store(op.y[row], cpu::modulated(op.modulation, row, std::move(n)));
  });
  if (op.amax) op.amax.set(0, cpu::largest_magnitude(op.rows, op.width, op.y));
}

void run(CpuCall /*call*/, const NormBackward& op) {
  if (!op.has_work()) return;
  const BackwardPass pass(op);
  std::vector<double> totals(BackwardPass::kSums * op.width);
  for (int64_t sample = 0; sample < op.modulation.samples; ++sample) {
    auto sums = pass.run_sample(sample);
    cpu::store(ParameterGradient{op.dscale[sample]}, pass.part(sums, BackwardPass::kDscale));
    cpu::store(ParameterGradient{op.dshift[sample]}, pass.part(sums, BackwardPass::kDshift));
    for (size_t i = 0; i < totals.size(); ++i) totals[i] += sums[i];
  }
  cpu::store(op.dweight, pass.part(totals, BackwardPass::kDweight));
  cpu::store(op.dbias, pass.part(totals, BackwardPass::kDbias));
}

}  // namespace stepfuse
