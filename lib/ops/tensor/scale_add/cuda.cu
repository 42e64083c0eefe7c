#include "cuda/elementwise.cuh"
#include "ops/tensor/scale_add/op.h"

namespace stepfuse {
namespace {

struct Kernel {
  static constexpr int kInputs = 2;
  ScaleAdd op;
  bool scales_in_place;

  // Gradients made ahead of time are scaled by an upstream gradient that is usually 1.
  __device__ bool idle() const { return scales_in_place && op.alpha.get() == 1; }

  struct Scales {
    float alpha;
    float beta;
  };
  __device__ Scales begin() const { return {op.alpha.get(), op.beta.get()}; }

  template <class Chunk>
  __device__ void operator()(Scales scales, const Chunk& chunk) const {
    const auto x = chunk.input(ScaleAdd::kX);
    const auto y = chunk.input(ScaleAdd::kY);
    chunk.store(ScaleAdd::kOut, cuda::generate<Chunk::kLanes>([&](int i) {
                  return op.combine(scales.alpha * x[i], scales.beta, y[i], chunk.index + i);
                }));
  }
};

}  // namespace

void run(CudaCall call, const ScaleAdd& op) {
  const auto& operands = op.layout.operands;
  const bool in_place = operands[ScaleAdd::kX].data == operands[ScaleAdd::kOut].data;
  cuda::run_elementwise(call, op.layout, Kernel{op, in_place && !operands[ScaleAdd::kY]});
}

}  // namespace stepfuse
