#include "cuda/row_engine.cuh"
#include "ops/swiglu/op.h"

namespace stepfuse {
namespace {

enum Input { kGate, kUp, kDy };

struct Forward {
  static constexpr auto kPattern = cuda::RowPattern::kMap;
  static constexpr int kSlots = 2;
  SwiGluForward op;

  auto inputs() const { return std::array{op.gate, op.up}; }
  bool aligned() const { return cuda::is_aligned(op.y); }

  template <class Row>
  __device__ void operator()(Row& row) const {
    row.finish([&](const auto& slot) {
      const auto gate = slot.input(kGate);
      const auto up = slot.input(kUp);
      slot.store(op.y, slot.map([&](int i) { return op.activate(gate[i]).value * up[i]; }));
    });
  }
};

struct Backward {
  static constexpr auto kPattern = cuda::RowPattern::kMap;
  static constexpr int kSlots = 2;
  SwiGluBackward op;

  auto inputs() const { return std::array{op.gate, op.up, op.dy}; }
  bool aligned() const { return cuda::all_aligned(op.dgate, op.dup, op.y); }

  template <class Row>
  __device__ void operator()(Row& row) const {
    row.finish([&](const auto& slot) {
      const auto gate = slot.input(kGate);
      const auto up = slot.input(kUp);
      const auto dy = slot.input(kDy);
      const auto f = slot.map([&](int i) { return op.activate(gate[i]).value; });
      const auto slope = slot.map([&](int i) { return op.activate(gate[i]).slope; });
      if (op.dgate) slot.store(op.dgate, slot.map([&](int i) { return dy[i] * up[i] * slope[i]; }));
      if (op.dup) slot.store(op.dup, slot.map([&](int i) { return dy[i] * f[i]; }));
      if (op.y) slot.store(op.y, slot.map([&](int i) { return f[i] * up[i]; }));
    });
  }
};

}  // namespace

void run(CudaCall call, const SwiGluForward& op) {
  cuda::run_rows(call, op.rows, op.width, Forward{op});
}

void run(CudaCall call, const SwiGluBackward& op) {
  if (op.dgate || op.dup || op.y) cuda::run_rows(call, op.rows, op.width, Backward{op});
}

}  // namespace stepfuse
