#include "cuda/abs_max.cuh"
#include "cuda/row_engine.cuh"
#include "ops/quantize/fp8/op.h"

namespace stepfuse {
namespace {

struct AbsMaxKernel {
  static constexpr auto kPattern = cuda::RowPattern::kReduce;
  static constexpr int kSlots = 8;
  AbsMax op;

  auto inputs() const { return std::array{op.x}; }
  bool aligned() const { return true; }

  template <class Row>
  __device__ void operator()(Row& row) const {
    cuda::RunningAbsMax amax(row, op.amax);
    row.finish([&](const auto& slot) { amax.add(slot, slot.input(0)); });
    amax.finish(row);
  }
};

// cuBLASLt refuses a scale that does not start on 16 bytes.
void align_scales(CudaCall& call, Gemm& gemm) {
  auto* const copies = call.workspace.take<cuda::Packet>(2);
  const Values a{gemm.a_scale.data, DType::kF32}, b{gemm.b_scale.data, DType::kF32};
  if (cuda::all_aligned(a, b)) return;
  cuda::for_each_index(
      call, 2, [=] __device__(int64_t i) { copies[i].x = (i == 0 ? a : b).at<unsigned>(0); });
  gemm.a_scale.data = &copies[0];
  gemm.b_scale.data = &copies[1];
}

}  // namespace

void run(CudaCall call, const AbsMax& op) {
  cuda::RunningAbsMax::clear(call, op.amax);
  cuda::run_rows(call, op.rows, op.width, AbsMaxKernel{op});
}

void run(CudaCall call, const ScaledMatmul& op) {
  if (!call.device.limits().multiplies_fp8) {
    fail(STEPFUSE_UNSUPPORTED, "GPU ", call.device.number(),
         " cannot multiply FP8, which needs compute capability 8.9");
  }
  if (op.gemm.m == 0 || op.gemm.n == 0) return;
  Gemm gemm = op.gemm;
  align_scales(call, gemm);
  run(call, gemm);
}

}  // namespace stepfuse
