// The order of GEMMs and loss steps, which is the same on both back ends.
#pragma once

#include "core/move_rows.h"
#include "ops/loss/linear_cross_entropy/op.h"
#include "ops/loss/linear_head.h"

namespace stepfuse {

template <class Call>
class LinearLossSteps {
 public:
  LinearLossSteps(Call call, const LinearCrossEntropy& op)
      : call_(call), op_(op), in_(op.take_operands(call_.workspace, Call::kBackend)) {}

  void run_all() {
    if (loss().needs_counts(op_.wants_gradient())) run(call_, CountTokens{loss()});
    if (op_.packs_tokens()) {
      run(call_, PackTokens{loss()});
      gather(op_.head.x, loss().tokens, loss().token_of_row, in_.head.x, loss().rows);
    }
    if (loss().rows > 0) {
      walk_logits();
    } else {
      skip_head(call_, op_.head);
      if (op_.dbias && !op_.head.accumulate)
        run(call_, MoveRows::fill(dbias_row(), 1, loss().vocab, 0));
    }
    if (op_.packs_tokens() && op_.head.dx) {
      gather(in_.head.dx, loss().rows, loss().row_of_token, op_.head.dx, loss().tokens);
    }
    if (loss().measures()) run(call_, FinishLoss{loss()});
  }

 private:
  const TokenLoss& loss() const { return in_.loss; }
  Rows dbias_row() const { return {op_.dbias.data, op_.dbias.dtype}; }

  void walk_logits() {
    const ChunkProblem problem = op_.chunk_problem(Call::kBackend);
    const ChunkPlan plan = plan_chunks(problem, call_.workspace.left());
    const ChunkPlan::Scratch scratch = plan.take_scratch(call_.workspace, problem);
    const Rows logits = scratch.logits;
    const HeadSteps<Call> head(call_, in_.head, plan, scratch);
    const auto walk = [&](bool measure, bool differentiate) {
      plan.for_each_piece(problem, [&](const Piece& piece) {
        head.make_logits(piece);
        const Span rows{piece.first_row, piece.rows};
        const Span columns{piece.first_column, piece.columns};
        run(call_,
            LossTile{loss(), rows, columns, logits, measure, differentiate ? logits : Rows{}});
        if (!differentiate) return;
        head.add_gradients(piece);
        if (op_.dbias) add_dbias(piece, logits);
      });
    };

    head.begin();
    if (op_.dbias) run(call_, MoveRows::fill(in_.ones, 1, loss().rows, 1));
    // A gradient needs its row's logsumexp, so cut rows are measured in a walk of their own.
    if (plan.columns < problem.vocab && problem.passes == 2) {
      walk(/*measure=*/true, /*differentiate=*/false);
      walk(/*measure=*/false, /*differentiate=*/true);
    } else {
      walk(loss().measures(), op_.wants_gradient());
    }
    head.finish();
    if (op_.dbias) {
      run(call_, MoveRows{.rows = 1,
                          .width = problem.vocab,
                          .source = in_.dbias,
                          .out = dbias_row(),
                          .accumulate = op_.head.accumulate});
    }
  }

  void add_dbias(const Piece& piece, Rows dlogits) {
    multiply(call_, 1, piece.columns, piece.rows, {in_.ones}, {dlogits},
             in_.dbias.from(0, piece.first_column), piece.first_row > 0);
  }

  void gather(Rows source, int64_t source_rows, int32_t* index, Rows out, int64_t rows) {
    run(call_, MoveRows{.rows = rows,
                        .width = op_.head.hidden,
                        .source = source,
                        .out = out,
                        .index = {index, DType::kI32},
                        .source_rows = source_rows,
                        .negative_is_zero = true});
  }

  Call call_;
  const LinearCrossEntropy& op_;
  LinearCrossEntropy::Operands in_;
};

template <class Call>
void run(Call call, const LinearCrossEntropy& op) {
  if (op.has_work()) LinearLossSteps<Call>(call, op).run_all();
}

}  // namespace stepfuse
