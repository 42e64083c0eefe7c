#include "ops/loss/token_loss.h"

#include "cuda/scratch.h"

namespace stepfuse {

void TokenLoss::take_scratch(Workspace& workspace, Backend backend) {
  counts = workspace.take<float>(kCounts);
  if (measures()) stats = workspace.take<RowStats>(rows);
  if (backend == Backend::kCuda) {
    sum_partials = cuda::take_sum_partials(workspace, count_items(), kTerms);
  }
}

}  // namespace stepfuse
