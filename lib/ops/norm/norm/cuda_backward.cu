#include "cuda/row_engine.cuh"
#include "cuda/sum.cuh"
#include "ops/norm/modulation.cuh"
#include "ops/norm/norm/op.h"

namespace stepfuse {
namespace {

enum Sum { kProducts, kDyTotals };
using SumOutputs = std::array<ParameterGradient, 2>;

template <NormKind kKind, int kSums>
struct Backward {
  static constexpr auto kPattern = cuda::RowPattern::kMultiPass;
  enum Input { kDy, kX, kDsum };
  NormBackward op;
  SumOutputs outputs;

  auto inputs() const {
    const Rows x = kKind != NormKind::kNone || outputs[kProducts] ? op.x : Rows{};
    if constexpr (kKind == NormKind::kLayer) {
      return std::array{op.dy, x};
    } else {
      return std::array{op.dy, x, op.dx ? op.dsum : Rows{}};
    }
  }
  __device__ auto row_values() const {
    if constexpr (kKind == NormKind::kLayer) {
      return std::array{op.rstd, op.mean};
    } else if constexpr (kKind == NormKind::kRms) {
      return std::array{op.rstd};
    } else {
      return std::array<Values, 0>{};
    }
  }
  int64_t samples() const { return op.modulation.samples; }
  auto column_sums() const {
    std::array<ParameterGradient, kSums> sums;
    std::copy_n(outputs.begin(), kSums, sums.begin());
    return sums;
  }
  bool aligned() const { return cuda::all_aligned(op.dx, op.gain.weight, op.modulation.scale); }

  // What takes dy to the gradient of h.
  template <class Columns>
  __device__ __forceinline__ auto constants(const Columns& columns, unsigned sample) const {
    const auto gain = cuda::affine(columns, op.gain.weight, op.gain.offset);
    const auto scale =
        cuda::affine(columns, op.modulation.scale[sample], op.modulation.scale_offset);
    return scale(gain(columns.map([](int) { return 1.0F; })));
  }

  template <class Row, size_t kValues>
  __device__ void operator()(Row& row, const std::array<float, kValues>& values) const {
    float rstd = 1;
    float mean = 0;
    if constexpr (kValues > 0) rstd = values[0];
    if constexpr (kValues > 1) mean = values[1];
    const auto centered = [&](const auto& slot) {
      const auto x = slot.input(kX);
      return slot.map([&](int i) { return x[i] - mean; });
    };
    const auto dh = [&](const auto& slot) {
      const auto dy = slot.input(kDy);
      const auto gain = slot.constants();
      return slot.map([&](int i) { return dy[i] * gain[i]; });
    };

    cuda::Floats<2> means{};  // of dh * h and of dh
    if (kKind != NormKind::kNone && op.dx) {
      row.for_each([&](const auto& slot) {
        const auto m = dh(slot);
        const auto x = centered(slot);
        means[0] += slot.sum(slot.map([&](int i) { return m[i] * x[i]; }));
        if (kKind == NormKind::kLayer) means[1] += slot.sum(m);
      });
      means = kKind == NormKind::kLayer ? row.mean(means) : cuda::Floats<2>{row.mean(means[0])};
      means[0] *= rstd;
    }

    row.finish([&](const auto& slot) {
      const auto dy = slot.input(kDy);
      typename Row::Slot::Lanes h{};
      if (kKind != NormKind::kNone || outputs[kProducts]) h = centered(slot);
      h = slot.map([&](int i) { return h[i] * rstd; });
      if (op.dx) {
        auto dx = dh(slot);
        if constexpr (kKind != NormKind::kNone) {
          dx = slot.map([&](int i) { return rstd * (dx[i] - means[1] - h[i] * means[0]); });
        }
        if constexpr (kKind != NormKind::kLayer) {
          if (op.dsum) dx = cuda::Add{}(dx, slot.input(kDsum));
        }
        slot.store(op.dx, dx);
      }
      if (outputs[kProducts]) {
        if (kKind == NormKind::kRms && op.gain.llama_rounding) h = slot.rounded(h);
        slot.add_to_column_sum(kProducts, slot.map([&](int i) { return dy[i] * h[i]; }));
      }
      if (kSums == 2 && outputs[kDyTotals]) slot.add_to_column_sum(kSums - 1, dy);
    });
  }
};

void run_kernel(const CudaCall& call, const NormBackward& op, const SumOutputs& outputs) {
  const auto run = [&](const auto& kernel) { cuda::run_rows(call, op.rows, op.width, kernel); };
  if (op.kind == NormKind::kLayer) return run(Backward<NormKind::kLayer, 2>{op, outputs});
  if (op.kind == NormKind::kNone) return run(Backward<NormKind::kNone, 2>{op, outputs});
  if (op.column_sums() == 2) return run(Backward<NormKind::kRms, 2>{op, outputs});
  run(Backward<NormKind::kRms, 1>{op, outputs});
}

// Makes the gradients of a modulated norm from each sample's sums.
void combine_sums(const CudaCall& call, const NormBackward& op, const SumOutputs& sums) {
  const Values products = sums[kProducts].values;
  const Values dy_totals = sums[kDyTotals].values;
  using Sums = std::array<double, 2>;
  const auto finish_sample = [=] __device__(int64_t column, int64_t sample) -> Sums {
    const float product = products.get_or(sample * op.width + column, 0);
    const float dy_total = dy_totals.get_or(sample * op.width + column, 0);
    const float gain = op.gain.weight ? op.gain.weight.get(column) + op.gain.offset : 1;
    const float through_bias = op.bias ? op.bias.get(column) * dy_total : 0;
    const Values scale = op.modulation.scale[sample];
    const double factor = scale ? scale.get(column) + op.modulation.scale_offset : 1;
    op.dscale[sample].set(column, product * gain + through_bias);
    op.dshift[sample].set(column, dy_total);
    return {factor * product, factor * dy_total};
  };
  const auto finish_column = [=] __device__(int64_t column, const Sums& totals) {
    if (op.dweight) op.dweight.write(column, totals[kProducts]);
    if (op.dbias) op.dbias.write(column, totals[kDyTotals]);
  };
  cuda::sum_each<Sums>(call, op.width, op.modulation.samples, finish_sample, finish_column);
}

}  // namespace

void run(CudaCall call, const NormBackward& op) {
  if (!op.has_work()) return;
  if (!op.is_modulated()) return run_kernel(call, op, {op.dweight, op.dbias});
  if (!op.combines_sums()) return run_kernel(call, op, {{{op.dscale[0]}, {op.dshift[0]}}});

  const int64_t count = op.modulation.samples * op.width;
  float* const memory = call.workspace.take<float>(2 * count);
  SumOutputs sums;
  if (op.sums_products()) sums[kProducts].values = {memory, DType::kF32};
  if (op.sums_dy()) sums[kDyTotals].values = {memory + count, DType::kF32};
  run_kernel(call, op, sums);
  combine_sums(call, op, sums);
}

}  // namespace stepfuse
