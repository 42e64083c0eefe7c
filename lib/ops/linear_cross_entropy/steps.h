// The order of GEMMs and loss steps, which is the same on both back ends.
#pragma once

#include <algorithm>

#include "core/gemm.h"
#include "ops/common/move_rows.h"
#include "ops/linear_cross_entropy/op.h"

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
      gather(op_.x, loss().tokens, loss().token_of_row, in_.x, loss().rows);
    }
    if (loss().rows > 0) {
      walk_logits();
    } else if (!op_.accumulate) {
      if (op_.dweight) run(call_, MoveRows::fill(op_.dweight, loss().vocab, op_.hidden, 0));
      if (op_.dbias) run(call_, MoveRows::fill(dbias_row(), 1, loss().vocab, 0));
    }
    if (op_.packs_tokens() && op_.dx) {
      gather(in_.dx, loss().rows, loss().row_of_token, op_.dx, loss().tokens);
    }
    if (loss().measures()) run(call_, FinishLoss{loss()});
  }

 private:
  const TokenLoss& loss() const { return in_.loss; }
  Rows dbias_row() const { return {op_.dbias.data, op_.dbias.dtype}; }

  void walk_logits() {
    const int64_t vocab = loss().vocab;
    const ChunkProblem problem = op_.chunk_problem(Call::kBackend);
    plan_ = plan_chunks(problem, call_.workspace.left());
    const auto scratch = plan_.take_scratch(call_.workspace, problem);
    const Rows sums{scratch.sums, DType::kF32, op_.hidden};
    logits_ = {scratch.logits, op_.x.dtype, plan_.logit_stride};
    dx_ = plan_.sums_dx ? sums : in_.dx;
    dweight_ = plan_.sums_dweight ? sums : op_.dweight;

    if (in_.weight.dtype != op_.weight.dtype) move(op_.weight, in_.weight, vocab, op_.hidden);
    if (op_.dbias) run(call_, MoveRows::fill(in_.ones, 1, loss().rows, 1));

    // A gradient needs its row's logsumexp, so cut rows are measured in a walk of their own.
    if (plan_.columns < vocab && loss().measures() && op_.wants_gradient()) {
      walk(/*measure=*/true, /*differentiate=*/false);
      walk(/*measure=*/false, /*differentiate=*/true);
    } else {
      walk(loss().measures(), op_.wants_gradient());
    }

    if (plan_.sums_dx) move(sums, in_.dx, loss().rows, op_.hidden);
    if (plan_.sums_dweight) move(sums, op_.dweight, vocab, op_.hidden, op_.accumulate);
    if (op_.dbias) move(in_.dbias, dbias_row(), 1, vocab, op_.accumulate);
  }

  void walk(bool measure, bool differentiate) {
    for (int64_t row = 0; row < loss().rows; row += plan_.rows) {
      for (int64_t column = 0; column < loss().vocab; column += plan_.columns) {
        const Span rows{row, std::min(plan_.rows, loss().rows - row)};
        const Span columns{column, std::min(plan_.columns, loss().vocab - column)};
        multiply(rows.count, columns.count, op_.hidden, {in_.x.from(row)},
                 transposed(in_.weight.from(column)), logits_, false);
        run(call_,
            LossTile{loss(), rows, columns, logits_, measure, differentiate ? logits_ : Rows{}});
        if (differentiate) add_gradients(rows, columns);
      }
    }
  }

  // From the piece's logit gradients, which have replaced its logits.
  void add_gradients(Span rows, Span columns) {
    if (dx_) {
      multiply(rows.count, op_.hidden, columns.count, {logits_}, {in_.weight.from(columns.first)},
               dx_.from(rows.first), columns.first > 0);
    }
    if (dweight_) {
      multiply(columns.count, op_.hidden, rows.count, transposed(logits_), {in_.x.from(rows.first)},
               dweight_.from(columns.first),
               rows.first > 0 || (op_.accumulate && !plan_.sums_dweight));
    }
    if (op_.dbias) {
      multiply(1, columns.count, rows.count, {in_.ones}, {logits_},
               in_.dbias.from(0, columns.first), rows.first > 0);
    }
  }

  static Matrix transposed(Rows rows) { return {rows, true}; }

  void multiply(int64_t m, int64_t n, int64_t k, Matrix a, Matrix b, Rows out, bool add) {
    run(call_,
        Gemm{.m = m, .n = n, .k = k, .a = a, .b = b, .addend = {add ? out : Rows{}}, .out = {out}});
  }

  void move(Rows source, Rows out, int64_t rows, int64_t width, bool add = false) {
    run(call_,
        MoveRows{.rows = rows, .width = width, .source = source, .out = out, .accumulate = add});
  }

  void gather(Rows source, int64_t source_rows, int32_t* index, Rows out, int64_t rows) {
    run(call_, MoveRows{.rows = rows,
                        .width = op_.hidden,
                        .source = source,
                        .out = out,
                        .index = {index, DType::kI32},
                        .source_rows = source_rows,
                        .negative_is_zero = true});
  }

  Call call_;
  const LinearCrossEntropy& op_;
  LinearCrossEntropy::Operands in_;
  ChunkPlan plan_;
  Rows logits_;
  Rows dx_;
  Rows dweight_;
};

template <class Call>
void run(Call call, const LinearCrossEntropy& op) {
  if (op.has_work()) LinearLossSteps<Call>(call, op).run_all();
}

}  // namespace stepfuse
