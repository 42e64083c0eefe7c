#include "cuda/row_engine.cuh"
#include "ops/norm/modulate/op.h"
#include "ops/norm/modulation.cuh"

namespace stepfuse {
namespace {

using cuda::Given;

template <Given kGiven>
struct Kernel {
  static constexpr auto kPattern = cuda::RowPattern::kMap;
  enum Input { kX, kResidual };
  Modulate op;
  cuda::SampleRows samples{op.modulation};

  // Only a gate comes with a residual, and without one twice as many packets can be in flight.
  static constexpr bool kMayAdd = kGiven == Given::kFactor || kGiven == Given::kUnknown;
  static constexpr int kSlots = kMayAdd ? 2 : 4;

  auto inputs() const {
    if constexpr (kMayAdd) {
      return std::array{op.x, op.residual};
    } else {
      return std::array{op.x};
    }
  }
  bool aligned() const { return cuda::is_aligned(op.y) && cuda::is_aligned(op.modulation); }

  template <class Row>
  __device__ void operator()(Row& row) const {
    const cuda::RowModulation<kGiven> modulation(op.modulation, samples, row.index());
    row.finish([&](const auto& slot) {
      auto y = modulation.at(slot)(slot.input(kX));
      if constexpr (kMayAdd) {
        if (op.residual) y = cuda::Add{}(y, slot.input(kResidual));
      }
      slot.store(op.y, y);
    });
  }
};

}  // namespace

void run(CudaCall call, const Modulate& op) {
  const Given given = cuda::given(op.modulation.scale, op.modulation.shift, op.x.dtype);
  const auto ran = [&]<Given kGiven>(const Kernel<kGiven>& kernel) {
    return given == kGiven && cuda::run_if_ordinary(call, op.rows, op.width, kernel);
  };
  if (ran(Kernel<Given::kBoth>{op}) || ran(Kernel<Given::kFactor>{op}) ||
      ran(Kernel<Given::kTerm>{op}))
    return;
  cuda::run_rows(call, op.rows, op.width, Kernel<Given::kUnknown>{op});
}

}  // namespace stepfuse
