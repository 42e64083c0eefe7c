// Linear cross-entropy is the shared loss steps around a TokenHead's, so it has no back-end code of
// its own.
#pragma once

#include "ops/loss/token_head_steps.h"
#include "ops/loss/token_loss.h"

namespace stepfuse {

using LinearCrossEntropy = TokenHead<TokenLoss>;

template <class Call>
void run(Call call, const LinearCrossEntropy& op) {
  if (!op.has_work()) return;
  const LinearCrossEntropy::Operands in = op.take_operands(call.workspace, Call::kBackend);
  if (in.loss.needs_counts(op.wants_gradient())) run(call, CountTokens{in.loss});
  TokenHeadSteps<Call, LossTile>(call, op, in).run_all();
  if (in.loss.has_results()) run(call, FinishLoss{in.loss});
}

}  // namespace stepfuse
