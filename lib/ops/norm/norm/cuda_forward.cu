#include "cuda/abs_max.cuh"
#include "cuda/row_engine.cuh"
#include "ops/norm/modulation.cuh"
#include "ops/norm/norm/op.h"

namespace stepfuse {
namespace {

using cuda::Given;

struct Forward {
  static constexpr auto kPattern = cuda::RowPattern::kMultiPass;
  NormForward op;
  cuda::SampleRows samples{op.modulation};

  bool aligned() const {
    return cuda::all_aligned(op.y, op.sum, op.gain.weight, op.bias) &&
           cuda::is_aligned(op.modulation);
  }
};

// Stands in for RunningAbsMax where none is wanted.
struct NoAbsMax {
  __device__ NoAbsMax(const auto& /*row*/, const Values& /*amax*/) {}
  __device__ void add(const auto& /*slot*/, const auto& /*values*/) {}
  __device__ void finish(auto& /*row*/) const {}
};

template <Given kGain, Given kModulation, class AbsMax>
struct RmsKernel : Forward {
  static constexpr int kSlots = 4;

  auto inputs() const { return std::array{op.x, op.residual}; }

  template <class Slot>
  __device__ __forceinline__ auto summed(const Slot& slot) const {
    const auto x = slot.input(0);
    if (!op.residual) return x;
    const auto residual = slot.input(1);
    return slot.rounded(slot.map([&](int i) { return x[i] + residual[i]; }));
  }

  template <class Row>
  __device__ void operator()(Row& row) const {
    AbsMax amax(row, op.amax);
    float squares = 0;
    row.for_each([&](const auto& slot) {
      const auto s = summed(slot);
      squares += slot.sum(slot.map([&](int i) { return s[i] * s[i]; }));
    });
    const float rstd = rsqrtf(row.mean(squares) + op.eps);
    if (row.leader() && op.rstd) op.rstd.at<float>(row.index()) = rstd;

    const cuda::RowModulation<kModulation> modulation(op.modulation, samples, row.index());
    row.finish([&](const auto& slot) {
      const auto gain = cuda::affine<kGain>(slot, op.gain.weight, op.gain.offset);
      const auto modulate = modulation.at(slot);
      const auto s = summed(slot);
      auto h = slot.map([&](int i) { return s[i] * rstd; });
      if (op.gain.llama_rounding) h = slot.rounded(h);
      const auto y = modulate(gain(h));
      slot.store(op.y, y);
      amax.add(slot, y);
      if (op.sum) slot.store(op.sum, s);
    });
    amax.finish(row);
  }
};

template <Given kGain, Given kModulation>
using RmsForward = RmsKernel<kGain, kModulation, NoAbsMax>;
template <Given kGain, Given kModulation>
using MeasuredRmsForward = RmsKernel<kGain, kModulation, cuda::RunningAbsMax>;

template <Given kAffine, Given kModulation>
struct LayerForward : Forward {
  static constexpr int kSlots = kAffine == Given::kNeither ? 4 : 6;

  auto inputs() const { return std::array{op.x}; }

  template <class Row>
  __device__ void operator()(Row& row) const {
    float sum = 0;
    row.for_each([&](const auto& slot) { sum += slot.sum(slot.input(0)); });
    const float pivot = row.mean(sum);

    // The deviations' own mean corrects the rounding in the first, which a large offset magnifies.
    cuda::Floats<2> sums{};
    row.for_each([&](const auto& slot) {
      const auto x = slot.input(0);
      const auto deviation = slot.map([&](int i) { return x[i] - pivot; });
      sums[0] += slot.sum(deviation);
      sums[1] += slot.sum(slot.map([&](int i) { return deviation[i] * deviation[i]; }));
    });
    const auto [correction, mean_square] = row.mean(sums);
    const float variance = mean_square - correction * correction;
    const float rstd = rsqrtf((variance < 0 ? 0 : variance) + op.eps);
    if (row.leader()) {
      if (op.mean) op.mean.at<float>(row.index()) = pivot + correction;
      if (op.rstd) op.rstd.at<float>(row.index()) = rstd;
    }

    const float offset = -correction * rstd;
    const cuda::RowModulation<kModulation> modulation(op.modulation, samples, row.index());
    row.finish([&](const auto& slot) {
      const auto affine = cuda::affine<kAffine>(slot, op.gain.weight, 0, op.bias);
      const auto modulate = modulation.at(slot);
      const auto x = slot.input(0);
      const auto h = slot.map([&](int i) { return (x[i] - pivot) * rstd + offset; });
      slot.store(op.y, modulate(affine(h)));
    });
  }
};

template <Given kOwn, Given kModulation>
struct Form {};

// kFull is what all of the norm's own parameters amount to.
template <template <Given, Given> class Kernel, Given kFull>
void run_norm(const CudaCall& call, const NormForward& op) {
  const Given own = cuda::given(op.gain.weight, op.bias, op.x.dtype);
  const Given modulation = cuda::given(op.modulation.scale, op.modulation.shift, op.x.dtype);
  const auto ran = [&]<Given kOwn, Given kModulation>(Form<kOwn, kModulation>) {
    return own == kOwn && modulation == kModulation &&
           cuda::run_if_ordinary(call, op.rows, op.width, Kernel<kOwn, kModulation>{{op}});
  };
  if (ran(Form<kFull, Given::kNeither>{}) || ran(Form<kFull, Given::kBoth>{}) ||
      ran(Form<Given::kNeither, Given::kBoth>{})) {
    return;
  }
  cuda::run_rows(call, op.rows, op.width, Kernel<Given::kUnknown, Given::kUnknown>{{op}});
}

}  // namespace

void run(CudaCall call, const NormForward& op) {
  if (op.kind == NormKind::kLayer) return run_norm<LayerForward, Given::kBoth>(call, op);
  if (!op.amax) return run_norm<RmsForward, Given::kFactor>(call, op);
  cuda::RunningAbsMax::clear(call, op.amax);
  run_norm<MeasuredRmsForward, Given::kFactor>(call, op);
}

}  // namespace stepfuse
