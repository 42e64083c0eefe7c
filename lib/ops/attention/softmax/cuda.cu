#include "cuda/log_sum_exp.cuh"
#include "cuda/row_engine.cuh"
#include "ops/attention/softmax/op.h"

namespace stepfuse {
namespace {

struct Forward {
  static constexpr auto kPattern = cuda::RowPattern::kMultiPass;
  static constexpr int kSlots = 4;
  SoftmaxForward op;

  auto inputs() const { return std::array{op.x}; }
  bool aligned() const { return cuda::is_aligned(op.y); }
  bool peels() const { return cuda::is_in_step(op.y, op.x); }

  template <class Row>
  __device__ void operator()(Row& row) const {
    const auto visible = static_cast<int>(op.visible(row.index()));
    const auto scaled = [&](const auto& slot) {
      auto z = slot.input(0);
      // Rounded on its own, so that both passes see the same values.
      if (op.scale != 1) z = slot.map([&](int i) { return __fmul_rn(z[i], op.scale); });
      return slot.masked(z, visible, -kInfinity);
    };
    LogSumExp lse;
    row.for_each([&](const auto& slot) { cuda::add_slot(lse, slot, scaled(slot)); });
    lse = row.reduce(lse, cuda::MergeLogSumExp{});

    const float normalizer = op.log ? logf(lse.sum) : fast_reciprocal(lse.sum);
    row.finish([&](const auto& slot) {
      const auto z = scaled(slot);
      slot.store(op.y,
                 op.log ? slot.map([&](int i) { return z[i] - lse.max - normalizer; })
                        : slot.map([&](int i) { return fast_exp(z[i] - lse.max) * normalizer; }));
    });
  }
};

struct Backward {
  static constexpr auto kPattern = cuda::RowPattern::kMultiPass;
  static constexpr int kSlots = 4;
  enum Input { kDy, kY };
  SoftmaxBackward op;

  auto inputs() const { return std::array{op.dy, op.y}; }
  bool aligned() const { return cuda::is_aligned(op.dx); }
  bool peels() const { return cuda::is_in_step(op.dx, op.dy); }

  template <class Row>
  __device__ void operator()(Row& row) const {
    const auto visible = static_cast<int>(op.visible(row.index()));
    float sum = 0;
    row.for_each([&](const auto& slot) {
      auto terms = slot.input(kDy);
      if (!op.log) {
        const auto y = slot.input(kY);
        terms = slot.map([&](int i) { return terms[i] * y[i]; });
      }
      sum += slot.sum(slot.masked(terms, visible, 0));
    });
    sum = row.sum(sum);

    row.finish([&](const auto& slot) {
      const auto dy = slot.input(kDy);
      const auto y = slot.input(kY);
      const auto dx =
          op.log ? slot.map([&](int i) { return op.scale * (dy[i] - fast_exp(y[i]) * sum); })
                 : slot.map([&](int i) { return op.scale * y[i] * (dy[i] - sum); });
      slot.store(op.dx, slot.masked(dx, visible, 0));
    });
  }
};

}  // namespace

void run(CudaCall call, const SoftmaxForward& op) {
  if (run_short_rows(call, op)) return;
  cuda::run_rows(call, op.rows, op.width, Forward{op});
}

void run(CudaCall call, const SoftmaxBackward& op) {
  if (!op.dx || run_short_rows(call, op)) return;
  cuda::run_rows(call, op.rows, op.width, Backward{op});
}

}  // namespace stepfuse
