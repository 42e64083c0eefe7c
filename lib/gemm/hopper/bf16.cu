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

hopper::Epilogue epilogue_of(const Gemm& gemm) {
  return {gemm.m, gemm.n, gemm.addend.rows, gemm.out.rows};
}

}  // namespace

bool suits_hopper(const CudaCall& call, const UpdatedGemm& gemm) {
  return gemm.a.rows.dtype == DType::kBF16 && gemm.k > 0 && gemm.update.depth > 0 &&
         all_aligned(gemm.a.rows, gemm.b.rows) && epilogue_of(gemm).suits(call.device) &&
         fills(call.device, gemm);
}

void run_on_hopper(CudaCall call, const UpdatedGemm& gemm) {
  using hopper::launch_product;
  using hopper::Operands;
  // Gemm's b is [k, n], and the kernel's [n, k].
  const auto launch = gemm.b.transposed ? launch_product<Operands::kBf16, BF16, false>
                                        : launch_product<Operands::kBf16Transposed, BF16, false>;
  launch(call, gemm.a.rows, gemm.b.rows, gemm.k, gemm.update, epilogue_of(gemm));
}

}  // namespace stepfuse::cuda
