// Matmul is a loop over the back end's batched GEMM, so it has no back-end code of its own.
#pragma once

#include <stepfuse/matmul.h>

#include "core/arguments.h"
#include "core/layout.h"
#include "core/move_rows.h"
#include "gemm/gemm.h"

namespace stepfuse {

struct Matmul {
  Gemm gemm;          // of the first batch
  Layout<4> batches;  // of a, b, addend and out

  static stepfuse_matmul_args defaults();
  static Matmul parse(const stepfuse_matmul_args& args, Arguments& check);
  WorkspaceSize workspace(Backend backend) const { return {0, preferred_gemm_workspace(backend)}; }

  // One GEMM over the innermost batch dimension, starting at this batch.
  Gemm gemm_from(int64_t batch) const;
};

template <class Call>
void run(Call call, const Matmul& op) {
  const int64_t count = op.batches.count();
  if (op.gemm.m == 0 || op.gemm.n == 0) return;
  if (op.gemm.k > 0) {
    for (int64_t batch = 0; batch < count; batch += op.batches.sizes[0]) {
      run(call, op.gemm_from(batch));
    }
    return;
  }
  // An empty product leaves only the addend.
  for (int64_t batch = 0; batch < count; ++batch) {
    const Gemm gemm = op.gemm_from(batch);
    run(call, MoveRows{.rows = gemm.m,
                       .width = gemm.n,
                       .source = gemm.addend.rows,
                       .out = gemm.out.rows,
                       .scale = gemm.addend.rows ? gemm.beta : 0});
  }
}

}  // namespace stepfuse
