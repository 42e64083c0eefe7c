#pragma once

#include <stepfuse/loss.h>

#include "core/arguments.h"
#include "core/call.h"
#include "ops/loss/linear_head.h"
#include "ops/loss/token_loss.h"

namespace stepfuse {

struct LinearCrossEntropy {
  TokenLoss loss;
  LinearHead head;
  Values dbias;

  bool wants_gradient() const { return head.dx || head.dweight || dbias; }
  bool has_work() const { return loss.measures() || wants_gradient(); }
  bool packs_tokens() const { return loss.rows < loss.tokens; }

  // The operands as the GEMMs see them: the caller's own, or scratch that stands in for them.
  struct Operands {
    TokenLoss loss;
    LinearHead head;
    Rows dbias;  // one row of fp32 sums
    Rows ones;   // one row, whose product with the logit gradients is their column sums
  };
  // Takes the scratch that does not depend on the chunk plan.
  Operands take_operands(Workspace& workspace, Backend backend) const;

  ChunkProblem chunk_problem(Backend backend) const;
  WorkspaceSize workspace(Backend backend) const;
};

template <class ArgsStruct>
struct LinearCrossEntropyCall : LinearCrossEntropy {
  static ArgsStruct defaults();
  static LinearCrossEntropyCall parse(const ArgsStruct& args, Arguments& check);
};

using LinearCrossEntropyForward =
    LinearCrossEntropyCall<stepfuse_linear_cross_entropy_forward_args>;
using LinearCrossEntropyBackward =
    LinearCrossEntropyCall<stepfuse_linear_cross_entropy_backward_args>;

// Gives kept tokens consecutive rows, in order, and fills the loss's two maps. An ignored token
// gets row -1; a kept one beyond the bound gets a row that does not exist.
struct PackTokens {
  TokenLoss loss;
};

void run(CpuCall call, const PackTokens& step);
void run(CudaCall call, const PackTokens& step);

}  // namespace stepfuse
