// The order of GEMMs and loss steps, which is the same on both back ends.
#pragma once

#include "ops/loss/linear_head.h"
#include "ops/loss/linear_jsd/op.h"

namespace stepfuse {

template <class Call>
void walk_jsd_logits(Call call, const LinearJsd::Operands& in, const ChunkProblem& problem) {
  const ChunkPlan plan = plan_chunks(problem, call.workspace.left());
  const ChunkPlan::Scratch scratch = plan.take_scratch(call.workspace, problem);
  const HeadSteps<Call> student(call, in.student, plan, scratch);
  const HeadSteps<Call> teacher(call, in.teacher, plan, {scratch.teacher_logits});

  student.begin();
  teacher.begin();
  const int passes_a_walk = plan.columns < problem.vocab ? 1 : problem.passes;
  for (int pass = 0; pass < problem.passes; pass += passes_a_walk) {
    plan.for_each_piece(problem, [&](const Piece& piece) {
      student.make_logits(piece);
      teacher.make_logits(piece);
      const JsdTile tile{
          in.loss, piece, scratch.logits, scratch.teacher_logits, pass, pass + passes_a_walk};
      run(call, tile);
      if (tile.makes(JsdTile::kDifferentiate)) student.add_gradients(piece);
    });
  }
  student.finish();
}

template <class Call>
void run(Call call, const LinearJsd& op) {
  if (!op.has_work()) return;
  LinearJsd::Operands in = op.take_operands(call.workspace, Call::kBackend);
  if (op.wants_gradient()) in.loss.inverse_divisor = run(call, in.invert_divisor);
  if (op.loss.reduction.rows > 0) {
    walk_jsd_logits(call, in, op.chunk_problem(Call::kBackend));
  } else {
    skip_head(call, op.student);
  }
  run(call, in.total);
}

}  // namespace stepfuse
