// The order of a TokenHead's GEMMs and tiles, which is the same on both back ends.
#pragma once

#include "core/move_rows.h"
#include "ops/loss/token_head.h"
#include "ops/loss/token_targets.h"

namespace stepfuse {

// A Tile is the loss's step over one piece of the logits, with the fields of a LossTile.
template <class Call, class Tile>
class TokenHeadSteps {
 public:
  using Loss = decltype(Tile::loss);
  using Operands = typename TokenHead<Loss>::Operands;

  // What is left of the call's workspace is the chunk plan's.
  TokenHeadSteps(Call call, const TokenHead<Loss>& op, const Operands& operands)
      : call_(call), op_(op), in_(operands) {}

  void run_all() {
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
  }

 private:
  const Loss& loss() const { return in_.loss; }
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
        run(call_, Tile{loss(), rows, columns, logits, measure, differentiate ? logits : Rows{}});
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
      walk(/*measure=*/true, op_.wants_gradient());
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
  const TokenHead<Loss>& op_;
  const Operands& in_;
};

}  // namespace stepfuse
