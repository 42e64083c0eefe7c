#include "gemm/hopper/kernel.cuh"
#include "gemm/updated.h"

namespace stepfuse::cuda {
namespace {

// cuBLASLt also has smaller tiles, which are worth a second product where ours leave tensor cores
// idle.
bool fills(const Device& device, const Gemm& gemm) {
  constexpr double kLeastUse = 0.8;
  const int64_t tiles = ceil_div(gemm.m, hopper::kTile) * ceil_div(gemm.n, hopper::kTile);
  const int64_t places = round_up(tiles, device.limits().multiprocessors / hopper::kPair);
  return static_cast<double>(gemm.m * gemm.n) >=
         kLeastUse * static_cast<double>(places) * hopper::kTile * hopper::kTile;
}

}  // namespace

bool run_fused(CudaCall call, const UpdatedGemm& gemm) {
  using hopper::launch_product;
  using hopper::Operands;
  const Rows& a = gemm.a.rows;
  const Rows& b = gemm.b.rows;
  const hopper::Epilogue epilogue{gemm.m, gemm.n, gemm.addend.rows, gemm.out.rows};
  if (a.dtype != DType::kBF16 || gemm.k == 0 || gemm.update.depth == 0 || !all_aligned(a, b) ||
      !epilogue.suits(call.device) || !fills(call.device, gemm))
    return false;
  // Gemm's b is [k, n], and the kernel's [n, k].
  const auto launch = gemm.b.transposed ? launch_product<Operands::kBf16, BF16, false>
                                        : launch_product<Operands::kBf16Transposed, BF16, false>;
  launch(call, a, b, gemm.k, gemm.update, epilogue);
  return true;
}

}  // namespace stepfuse::cuda
