#include "cuda/row_engine.cuh"
#include "ops/rms_norm/op.h"

namespace stepfuse {
namespace {

template <class Columns>
__device__ __forceinline__ auto load_gain(const Columns& columns, const RmsGain& gain) {
  if (!gain.weight) return columns.map([](int) { return 1.0F; });
  const auto weight = columns.parameter(gain.weight);
  return columns.map([&](int i) { return weight[i] + gain.offset; });
}

struct Forward {
  static constexpr auto kPattern = cuda::RowPattern::kMultiPass;
  static constexpr int kSlots = 4;
  RmsNormForward op;

  auto inputs() const { return std::array{op.x, op.residual}; }
  bool aligned() const { return cuda::all_aligned(op.y, op.sum, op.gain.weight); }

  template <class Slot>
  __device__ __forceinline__ auto summed(const Slot& slot) const {
    const auto x = slot.input(0);
    if (!op.residual) return x;
    const auto residual = slot.input(1);
    return slot.rounded(slot.map([&](int i) { return x[i] + residual[i]; }));
  }

  template <class Row>
  __device__ void operator()(Row& row) const {
    float squares = 0;
    row.for_each([&](const auto& slot) {
      const auto s = summed(slot);
      squares += slot.sum(slot.map([&](int i) { return s[i] * s[i]; }));
    });
    const float rstd = rsqrtf(row.mean(squares) + op.eps);
    if (row.leader() && op.rstd) op.rstd.at<float>(row.index()) = rstd;

    row.finish([&](const auto& slot) {
      const auto gain = load_gain(slot, op.gain);
      const auto s = summed(slot);
      auto h = slot.map([&](int i) { return s[i] * rstd; });
      if (op.gain.llama_rounding) h = slot.rounded(h);
      slot.store(op.y, slot.map([&](int i) { return h[i] * gain[i]; }));
      if (op.sum) slot.store(op.sum, s);
    });
  }
};

struct Backward {
  static constexpr auto kPattern = cuda::RowPattern::kMultiPass;

  enum Input { kDy, kX, kDsum };
  RmsNormBackward op;

  auto inputs() const { return std::array{op.dy, op.x, op.dx ? op.dsum : Rows{}}; }
  auto column_sums() const { return std::array{op.dweight}; }
  bool aligned() const { return cuda::all_aligned(op.dx, op.gain.weight); }

  template <class Columns>
  __device__ __forceinline__ auto constants(const Columns& columns) const {
    return load_gain(columns, op.gain);
  }

  template <class Row>
  __device__ void operator()(Row& row) const {
    const float rstd = row.value_of(op.rstd);
    float mean = 0;
    if (op.dx) {
      row.for_each([&](const auto& slot) {
        const auto gain = slot.constants();
        const auto dy = slot.input(kDy);
        const auto x = slot.input(kX);
        mean += slot.sum(slot.map([&](int i) { return dy[i] * gain[i] * x[i]; }));
      });
      mean = row.mean(mean) * rstd;
    }

    row.finish([&](const auto& slot) {
      const auto dy = slot.input(kDy);
      auto h = slot.input(kX);
      h = slot.map([&](int i) { return h[i] * rstd; });
      if (op.dx) {
        const auto gain = slot.constants();
        auto dx = slot.map([&](int i) { return rstd * (dy[i] * gain[i] - h[i] * mean); });
        if (op.dsum) {
          const auto dsum = slot.input(kDsum);
          dx = slot.map([&](int i) { return dx[i] + dsum[i]; });
        }
        slot.store(op.dx, dx);
      }
      if (op.dweight) {
        if (op.gain.llama_rounding) h = slot.rounded(h);
        slot.add_to_column_sum(0, slot.map([&](int i) { return dy[i] * h[i]; }));
      }
    });
  }
};

}  // namespace

void run(CudaCall call, const RmsNormForward& op) {
  cuda::run_rows(call, op.rows, op.width, Forward{op});
}

void run(CudaCall call, const RmsNormBackward& op) {
  if (op.dx || op.dweight) cuda::run_rows(call, op.rows, op.width, Backward{op});
}

}  // namespace stepfuse
