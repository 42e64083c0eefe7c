// A model's last layer, whose logits x weight^T the linear losses make a piece at a time.
#pragma once

#include <cstdint>

#include "core/arguments.h"
#include "core/move_rows.h"
#include "gemm/gemm.h"
#include "ops/loss/chunk_plan.h"
#include "ops/quantize/int8_linear/weight_gradient.h"

namespace stepfuse {

struct LinearHead {
  int64_t vocab = 0;
  int64_t hidden = 0;
  Rows x;
  Rows weight;
  Rows dx;
  Rows dweight;
  bool accumulate = false;
  bool int8_dweight = false;
  Rows gemm_weight;  // the weight, or scratch for it in x's dtype

  // The gradients are optional.
  static LinearHead parse(const Tensor& x, const Tensor& weight, const Tensor& dx = {},
                          const Tensor& dweight = {}, stepfuse_flag accumulate = 0);
  void take_scratch(Workspace& workspace);
  ChunkProblem chunk_problem(Backend backend, int64_t rows, int passes) const;
};

// Refuses a temperature that is not positive and finite, or whose reciprocal would not be.
float parse_inverse_temperature(double temperature);

// Scratch whose rows start on 16 bytes.
Rows take_rows(Workspace& workspace, DType dtype, int64_t rows, int64_t width);

// What a batch of no rows does to the gradients.
template <class Call>
void skip_head(const Call& call, const LinearHead& head) {
  if (head.dweight && !head.accumulate) {
    run(call, MoveRows::fill(head.dweight, head.vocab, head.hidden, 0));
  }
}

// A head's GEMMs over the pieces of a plan, which are the same on both back ends.
template <class Call>
class HeadSteps {
 public:
  // What is left of the call's workspace is the GEMMs'.
  HeadSteps(const Call& call, const LinearHead& head, const ChunkPlan& plan,
            const ChunkPlan::Scratch& scratch)
      : call_(call),
        head_(head),
        plan_(plan),
        logits_(scratch.logits),
        sums_{scratch.sums, DType::kF32, head.hidden},
        for_int8_dweight_(scratch.for_int8_dweight) {}

  void begin() const {
    if (head_.weight.dtype != head_.x.dtype) move(head_.weight, head_.gemm_weight, head_.vocab);
  }

  void make_logits(const Piece& piece) const {
    multiply(call_, piece.rows, piece.columns, head_.hidden, {head_.x.from(piece.first_row)},
             transposed(head_.gemm_weight.from(piece.first_column)), logits_, false);
  }

  // From the piece's logit gradients, which have replaced its logits.
  void add_gradients(const Piece& piece) const {
    if (head_.dx) {
      multiply(call_, piece.rows, head_.hidden, piece.columns, {logits_},
               {head_.gemm_weight.from(piece.first_column)},
               (plan_.sums_dx ? sums_ : head_.dx).from(piece.first_row), piece.first_column > 0);
    }
    if (!head_.dweight) return;
    const Rows x = head_.x.from(piece.first_row);
    const Rows out = (plan_.sums_dweight ? sums_ : head_.dweight).from(piece.first_column);
    const bool adds = piece.first_row > 0 || (head_.accumulate && !plan_.sums_dweight);
    if (head_.int8_dweight) {
      Call within = call_;
      within.workspace = for_int8_dweight_;
      run(within,
          Int8WeightGradient{piece.rows, piece.columns, head_.hidden, logits_, x, out, adds});
    } else {
      multiply(call_, piece.columns, head_.hidden, piece.rows, transposed(logits_), {x}, out, adds);
    }
  }

  // Rounds a gradient that was summed in fp32. A plan that sums dx does not cut the rows.
  void finish() const {
    if (plan_.sums_dx) move(sums_, head_.dx, plan_.rows);
    if (plan_.sums_dweight) move(sums_, head_.dweight, head_.vocab, head_.accumulate);
  }

 private:
  static Matrix transposed(Rows rows) { return {rows, true}; }

  void move(Rows source, Rows out, int64_t rows, bool add = false) const {
    run(call_,
        MoveRows{
            .rows = rows, .width = head_.hidden, .source = source, .out = out, .accumulate = add});
  }

  Call call_;
  LinearHead head_;
  ChunkPlan plan_;
  Rows logits_;
  Rows sums_;
  Workspace for_int8_dweight_;
};

}  // namespace stepfuse
