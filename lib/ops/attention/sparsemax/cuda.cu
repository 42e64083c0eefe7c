#include "cuda/row_engine.cuh"
#include "ops/attention/sparsemax/op.h"

namespace stepfuse {
namespace {

// Sums over some entries.
struct Support {
  int count = 0;
  float sum = 0;
  float excess = 0;  // over tau

  __device__ Support operator+(Support other) const {
    return {count + other.count, sum + other.sum, excess + other.excess};
  }
  __device__ void add_if_above(float z, float tau) {
    if (z > tau) *this = *this + Support{1, z, z - tau};
  }
};

struct Forward {
  static constexpr auto kPattern = cuda::RowPattern::kMultiPass;
  static constexpr int kSlots = 8;
  SparsemaxForward op;

  auto inputs() const { return std::array{op.x}; }
  bool aligned() const { return cuda::is_aligned(op.y); }

  template <class Row>
  __device__ void operator()(Row& row) const {
    row.prefetch();
    const auto visible = static_cast<int>(op.visible(row.index()));
    const auto entries = [&](const auto& slot) {
      return slot.masked(slot.input(0), visible, -kInfinity);
    };

    // Few entries come near the maximum, so a thread's best usually stands for all of its own.
    float best = -kInfinity;
    float runner_up = -kInfinity;
    row.for_each([&](const auto& slot) {
      const auto x = entries(slot);
      slot.each([&](int i) {
        runner_up = fmaxf(runner_up, fminf(best, x[i]));
        best = cuda::MaxOrNaN{}(best, x[i]);
      });
    });
    const float largest = row.reduce(best, cuda::MaxOrNaN{}, -kInfinity);
    const float origin = sparsemax_origin(largest);
    const bool is_defined = isfinite(largest);

    float tau = is_defined ? largest - origin - 1 : kNaN;
    const float highest_tau = nextafterf(largest - origin, -kInfinity);
    const auto step = [&](Support own) {
      const Support support = row.sum(own);
      const float next = (support.sum - 1) * fast_reciprocal(static_cast<float>(support.count));
      // Rounding must not take tau back, or it could cycle, nor leave nothing above it.
      if (is_defined) tau = fminf(fmaxf(tau, next), highest_tau);
      return support;
    };
    const auto best_only = [&] {
      Support support;
      support.add_if_above(best - origin, tau);
      return support;
    };
    const auto all_own = [&] {
      if (!(runner_up - origin > tau)) return best_only();
      Support support;
      row.for_each([&](const auto& slot) {
        const auto x = entries(slot);
        Support part;
        slot.each([&](int i) { part.add_if_above(x[i] - origin, tau); });
        support = support + part;
      });
      return support;
    };

    // Any part of the row gives a tau that is not too high, and this part takes no pass over it.
    step(best_only());
    // Teams that share a warp wait for each other, and further steps leave their tau as it is.
    Support support{-1};
    for (bool settled = false; !__all_sync(cuda::kWholeWarp, settled);) {
      const int last_count = support.count;
      support = step(all_own());
      settled = support.count == last_count;
    }

    // What one float could not hold of tau, which matters where a wide row is flat.
    const float rest = (support.excess - 1) * fast_reciprocal(static_cast<float>(support.count));
    row.finish([&](const auto& slot) {
      const auto x = entries(slot);
      slot.store(op.y,
                 slot.map([&](int i) { return cuda::MaxOrNaN{}(x[i] - origin - tau - rest, 0); }));
    });
  }
};

struct Backward {
  static constexpr auto kPattern = cuda::RowPattern::kMultiPass;
  static constexpr int kSlots = 4;
  enum Input { kDy, kY };
  SparsemaxBackward op;

  auto inputs() const { return std::array{op.dy, op.y}; }
  bool aligned() const { return cuda::is_aligned(op.dx); }

  template <class Row>
  __device__ void operator()(Row& row) const {
    cuda::Floats<2> sums{};  // of dy and of 1, over the support
    row.for_each([&](const auto& slot) {
      const auto dy = slot.input(kDy);
      const auto y = slot.input(kY);
      sums[0] += slot.sum(slot.map([&](int i) { return y[i] > 0 ? dy[i] : 0; }));
      sums[1] += slot.sum(slot.map([&](int i) { return y[i] > 0 ? 1.0F : 0; }));
    });
    sums = row.sum(sums);

    const float mean = sums[0] / sums[1];
    row.finish([&](const auto& slot) {
      const auto dy = slot.input(kDy);
      const auto y = slot.input(kY);
      slot.store(op.dx, slot.map([&](int i) { return y[i] <= 0 ? 0 : dy[i] - mean; }));
    });
  }
};

}  // namespace

void run(CudaCall call, const SparsemaxForward& op) {
  cuda::run_rows(call, op.rows, op.width, Forward{op});
}

void run(CudaCall call, const SparsemaxBackward& op) {
  if (op.dx) cuda::run_rows(call, op.rows, op.width, Backward{op});
}

}  // namespace stepfuse
