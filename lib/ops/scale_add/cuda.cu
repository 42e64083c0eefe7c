#include "cuda/elementwise.cuh"
#include "ops/scale_add/op.h"

namespace stepfuse {
namespace {

struct Kernel {
  static constexpr int kInputs = 2;
  ScaleAdd op;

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

void run(CudaCall call, const ScaleAdd& op) { cuda::run_elementwise(call, op.layout, Kernel{op}); }

}  // namespace stepfuse
