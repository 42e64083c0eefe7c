#include "cuda/elementwise.cuh"
#include "ops/tensor/copy/op.h"

namespace stepfuse {
namespace {

struct Kernel : cuda::Stateless {
  static constexpr int kInputs = 1;
  bool casts;

  template <class Chunk>
  __device__ void operator()(State /*state*/, const Chunk& chunk) const {
    if (casts) return chunk.store(Copy::kOut, chunk.input(Copy::kX));
    chunk.store_bits(Copy::kOut, chunk.packets[Copy::kX]);
  }
};

}  // namespace

void run(CudaCall call, const Copy& op) {
  cuda::run_elementwise(call, op.layout, Kernel{{}, op.casts()});
}

}  // namespace stepfuse
