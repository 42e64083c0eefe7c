#include "cuda/elementwise.cuh"
#include "ops/adamw/op.h"

namespace stepfuse {
namespace {

struct Kernel {
  static constexpr int kInputs = AdamW::kRounded;
  AdamW op;

  __device__ AdamW::Coefficients begin() const { return op.coefficients(); }

  template <class Chunk>
  __device__ void operator()(const AdamW::Coefficients& coefficients, const Chunk& chunk) const {
    if (coefficients.skip) return;
    const auto grad = chunk.input(AdamW::kGrad);
    auto weight = chunk.input(AdamW::kWeight);
    auto m = chunk.input(AdamW::kExpAvg);
    auto v = chunk.input(AdamW::kExpAvgSq);
    cuda::unrolled<Chunk::kLanes>(
        [&](int i) { op.update(coefficients, chunk.index + i, grad[i], weight[i], m[i], v[i]); });
    chunk.store(AdamW::kWeight, weight);
    chunk.store(AdamW::kRounded, weight);
    chunk.store(AdamW::kExpAvg, m);
    chunk.store(AdamW::kExpAvgSq, v);
  }
};

}  // namespace

void run(CudaCall call, const AdamW& op) { cuda::run_elementwise(call, op.layout, Kernel{op}); }

}  // namespace stepfuse
