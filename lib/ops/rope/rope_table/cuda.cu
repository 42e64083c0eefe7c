#include "cuda/launch.cuh"
#include "ops/rope/rope_table/op.h"

namespace stepfuse {

void run(CudaCall call, const RopeTable& op) {
  cuda::for_each_index(call, op.rows * op.pairs,
                       [op] __device__(int64_t i) { op.write(i / op.pairs, i % op.pairs); });
}

}  // namespace stepfuse
