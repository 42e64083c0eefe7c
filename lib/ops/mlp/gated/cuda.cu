#include "cuda/row_engine.cuh"
#include "ops/mlp/gated/op.h"

namespace stepfuse {
namespace {

enum Input { kGate, kUp, kDy };

template <class Activate>
struct Forward {
  static constexpr auto kPattern = cuda::RowPattern::kMap;
  static constexpr int kSlots = 2;
  GatedForward op;
  Activate activate;

  auto inputs() const { return std::array{op.gate, op.up}; }
  bool aligned() const { return cuda::is_aligned(op.y); }

  template <class Row>
  __device__ void operator()(Row& row) const {
    row.finish([&](const auto& slot) {
      const auto gate = slot.input(kGate);
      const auto up = slot.input(kUp);
      slot.store(op.y, slot.map([&](int i) { return activate(gate[i]).value * up[i]; }));
    });
  }
};

template <class Activate>
struct Backward {
  static constexpr auto kPattern = cuda::RowPattern::kMap;
  static constexpr int kSlots = 2;
  GatedBackward op;
  Activate activate;

  auto inputs() const { return std::array{op.gate, op.up, op.dy}; }
  bool aligned() const { return cuda::all_aligned(op.dgate, op.dup, op.y); }

  template <class Row>
  __device__ void operator()(Row& row) const {
    row.finish([&](const auto& slot) {
      const auto gate = slot.input(kGate);
      const auto up = slot.input(kUp);
      const auto dy = slot.input(kDy);
      const auto f = slot.map([&](int i) { return activate(gate[i]).value; });
      const auto slope = slot.map([&](int i) { return activate(gate[i]).slope; });
      if (op.dgate) slot.store(op.dgate, slot.map([&](int i) { return dy[i] * up[i] * slope[i]; }));
      if (op.dup) slot.store(op.dup, slot.map([&](int i) { return dy[i] * f[i]; }));
      if (op.y) slot.store(op.y, slot.map([&](int i) { return f[i] * up[i]; }));
    });
  }
};

template <template <class> class Kernel, class Op>
void run_kernel(const CudaCall& call, const Op& op, const Activation& activation) {
  std::visit(
      [&](auto activate) {
        cuda::run_rows(call, op.rows, op.width, Kernel<decltype(activate)>{op, activate});
      },
      activation);
}

}  // namespace

void run(CudaCall call, const GatedForward& op, const Activation& activation) {
  run_kernel<Forward>(call, op, activation);
}

void run(CudaCall call, const GatedBackward& op, const Activation& activation) {
  if (op.dgate || op.dup || op.y) run_kernel<Backward>(call, op, activation);
}

}  // namespace stepfuse
