// A linear head with a bias, and a loss of each token's logits and target: what linear
// cross-entropy and the log-probabilities share. token_head_steps.h runs it.
//
// A Loss is a TokenTargets with
//   Values bias;
//   bool has_results() const;    other than gradients
//   void take_scratch(Workspace&, Backend);
#pragma once

#include <algorithm>

#include "core/arguments.h"
#include "core/call.h"
#include "ops/loss/linear_head.h"

namespace stepfuse {

template <class Loss>
struct TokenHead {
  Loss loss;
  LinearHead head;
  Values dbias;

  bool wants_gradient() const { return head.dx || head.dweight || dbias; }
  bool has_work() const { return loss.has_results() || wants_gradient(); }
  bool packs_tokens() const { return loss.rows < loss.tokens; }

  // parse_loss(x, weight, vocab) gives the loss, but for its bias and its bound on the rows.
  template <class Args, class ParseLoss>
  static TokenHead parse_head(const Args& args, Arguments& check, const ParseLoss& parse_loss) {
    const Tensor x = check.input("x", args.x);
    const Tensor weight = check.input("weight", args.weight);
    const Tensor bias = check.input("bias", args.bias);
    TokenHead op;
    if constexpr (requires { args.dx; }) {
      const Tensor dx = check.output("dx", args.dx);
      const Tensor dweight = check.output("dweight", args.dweight);
      op.head = LinearHead::parse(x, weight, dx, dweight, args.accumulate);
    } else {
      op.head = LinearHead::parse(x, weight);
    }
    op.loss = parse_loss(x, weight, op.head.vocab);
    op.loss.bias = bias.parameter_of(x).shaped({op.head.vocab}).dense();
    if (integer("max_kept_tokens", args.max_kept_tokens, -1) >= 0) {
      op.loss.rows = std::min(args.max_kept_tokens, op.loss.tokens);
    }
    if constexpr (requires { args.dbias; }) {
      const Tensor gradient = check.output("dbias", args.dbias);
      op.dbias = parameter_gradient(gradient, bias, x, args.accumulate).values;
    }
    return op;
  }

  // The operands as the GEMMs see them: the caller's own, or scratch that stands in for them.
  struct Operands {
    Loss loss;
    LinearHead head;
    Rows dbias;  // one row of fp32 sums
    Rows ones;   // one row, whose product with the logit gradients is their column sums
  };

  // Takes the scratch that does not depend on the chunk plan.
  Operands take_operands(Workspace& workspace, Backend backend) const {
    const DType dtype = head.x.dtype;
    Operands operands{loss, head, {}, {}};
    operands.loss.take_scratch(workspace, backend);
    if (packs_tokens()) {
      operands.loss.row_of_token = workspace.take<int32_t>(loss.tokens);
      operands.loss.token_of_row = workspace.take<int32_t>(loss.rows);
      operands.head.x = take_rows(workspace, dtype, loss.rows, head.hidden);
      if (head.dx) operands.head.dx = take_rows(workspace, dtype, loss.rows, head.hidden);
    }
    operands.head.take_scratch(workspace);
    if (dbias) {
      operands.dbias = take_rows(workspace, DType::kF32, 1, loss.vocab);
      operands.ones = take_rows(workspace, dtype, 1, loss.rows);
    }
    return operands;
  }

  ChunkProblem chunk_problem(Backend backend) const {
    return head.chunk_problem(backend, loss.rows, wants_gradient() ? 2 : 1);
  }

  WorkspaceSize workspace(Backend backend) const {
    if (!has_work()) return {};
    Workspace counter;
    take_operands(counter, backend);
    const WorkspaceSize chunks = chunk_workspace(chunk_problem(backend));
    return {counter.used() + chunks.least, counter.used() + chunks.preferred};
  }
};

}  // namespace stepfuse
