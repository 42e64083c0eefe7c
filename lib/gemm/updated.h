// A float product with a low-rank update.
#pragma once

#include "core/move_rows.h"
#include "gemm/gemm.h"
#include "gemm/low_rank.h"

namespace stepfuse {

// One batch, with no factors, where a is not transposed. Any size may be 0, and `out` is optional.
struct UpdatedGemm : Gemm {
  LowRank update{};  // of a's dtype

  static WorkspaceSize workspace(Backend backend) {
    // The fused kernel counts its tiles in one word.
    return {backend == Backend::kCuda ? Workspace::kAlignment : 0,
            preferred_gemm_workspace(backend)};
  }
};

namespace cuda {
// The kernel in gemm/hopper does all of it, if the GPU and the sizes suit that.
bool suits_hopper(const CudaCall& call, const UpdatedGemm& gemm);
void run_on_hopper(CudaCall call, const UpdatedGemm& gemm);
}  // namespace cuda

template <class Call>
void run(Call call, const UpdatedGemm& gemm) {
  if (!gemm.out.rows || gemm.m == 0 || gemm.n == 0) return;
  if constexpr (Call::kBackend == Backend::kCuda) {
    if (cuda::suits_hopper(call, gemm)) return cuda::run_on_hopper(call, gemm);
  }
  // The update goes first, since the larger product can hide the time of reading it back.
  Gemm base = gemm;
  if (const auto& [depth, u, v] = gemm.update; depth > 0) {
    Gemm update = base;
    update.k = depth;
    update.a = {u};
    update.b = {v, /*transposed=*/true};
    run(call, update);
    base.addend = base.out;
  }
  if (base.k > 0) return run(call, base);
  const Rows& addend = base.addend.rows;
  run(call, MoveRows{gemm.m, gemm.n, addend, gemm.out.rows, /*scale=*/addend ? 1.0F : 0.0F});
}

}  // namespace stepfuse
