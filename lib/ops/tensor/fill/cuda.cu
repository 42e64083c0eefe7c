#include "cuda/elementwise.cuh"
#include "ops/tensor/fill/op.h"

namespace stepfuse {
namespace {

struct Kernel : cuda::Stateless {
  static constexpr int kInputs = 0;
  Fill op;

  template <class Chunk>
  __device__ void operator()(State /*state*/, const Chunk& chunk) const {
    // Integers never come in packets.
    if (Chunk::kLanes == 1 && !op.fills_floats()) {
      return chunk.operands[0].set_integer(0, op.integer_value);
    }
    chunk.store(0, cuda::generate<Chunk::kLanes>([&](int i) { return op.value(chunk.index + i); }));
  }
};

}  // namespace

void run(CudaCall call, const Fill& op) { cuda::run_elementwise(call, op.layout, Kernel{{}, op}); }

}  // namespace stepfuse
