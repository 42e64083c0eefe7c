#include "gemm/hopper/kernel.cuh"
#include "gemm/int8/kernels.h"

namespace stepfuse::cuda {

static_assert(hopper::kTile == 256 &&
              hopper::kPair * hopper::kMultiplyingWarps == Int8Gemm::kTileWarps);

static hopper::Epilogue epilogue_of(const Int8Gemm& gemm, float* squares = nullptr) {
  return {gemm.m, gemm.n, gemm.addend, gemm.out, gemm.a.scale, gemm.b.scale, gemm.bias, squares};
}

bool suits_hopper(const CudaCall& call, const Int8Gemm& gemm) {
  return gemm.k > 0 && epilogue_of(gemm).suits(call.device);
}

void run_on_hopper(CudaCall call, const Int8Gemm& gemm) {
  using hopper::launch_product;
  constexpr auto kInt8 = hopper::Operands::kInt8;
  const hopper::Epilogue epilogue = epilogue_of(gemm, gemm.take_squares(call.workspace));
  dispatch_float(gemm.out.dtype, [&]<class T>(T) {
    dispatch_bool(static_cast<bool>(gemm.norm), [&]<class Norm>(Norm) {
      launch_product<kInt8, T, Norm::value>(call, gemm.a.q, gemm.b.q, gemm.k, gemm.update,
                                            epilogue);
    });
  });
  finish_norm(call, gemm, epilogue.squares, gemm.tiles() * Int8Gemm::kTileWarps);
}

}  // namespace stepfuse::cuda
