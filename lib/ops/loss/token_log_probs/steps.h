// The order of steps, which is the same on both back ends.
#pragma once

#include "ops/loss/token_head_steps.h"
#include "ops/loss/token_log_probs/op.h"

namespace stepfuse {

using TokenLogProbs = TokenHead<LogProbs>;

template <class Call>
void run(Call call, const TokenLogProbs& op) {
  if (!op.has_work()) return;
  const TokenLogProbs::Operands in = op.take_operands(call.workspace, Call::kBackend);
  TokenHeadSteps<Call, LogProbTile>(call, op, in).run_all();
  if (in.loss.has_results()) run(call, FinishLogProbs{in.loss});
}

}  // namespace stepfuse
