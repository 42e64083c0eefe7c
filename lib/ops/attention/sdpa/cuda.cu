#include "cuda/launch.cuh"
#include "ops/attention/sdpa/offsets.cuh"
#include "ops/attention/sdpa/plan.h"

namespace stepfuse::sdpa {
namespace {

// One block is enough, since it has work only after a caller's mistake.
__global__ void spoil_if_unsound_kernel(const __grid_constant__ Attention op) {
  cuda::await_earlier_kernels();
  if (has_sound_offsets(op)) return;
  for (int number = 0; number <= kDv; ++number) {
    const auto operand = static_cast<Operand>(number);
    if (!op.writes(operand)) continue;
    for (int64_t i = threadIdx.x; i < op.count_of(operand); i += blockDim.x) {
      op.element(operand, i).set(0, kNaN);
    }
  }
}

}  // namespace

void run(CudaCall call, const Attention& op) {
  check_plan_is_for(op, call.device.number());
  if (!needs_cudnn(op)) {
    run_tiled(call, op);
  } else if (op.plan != nullptr) {
    op.plan->kernel->run(call, op);
  } else {
    invalid(Fault::kMissing, "plan", " is required on a GPU, unless tiled is set");
  }
  if (op.offsets) cuda::launch(call, spoil_if_unsound_kernel, {1, 256}, op);
}

}  // namespace stepfuse::sdpa
