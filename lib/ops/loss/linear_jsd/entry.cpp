#include "api/entry.h"
#include "ops/loss/linear_jsd/op.h"
#include "ops/loss/linear_jsd/steps.h"

namespace stepfuse {
namespace {

template <class Args>
struct LinearJsdCall : LinearJsd {
  static Args defaults() {
    Args args{};
    args.beta = 0.5;
    args.temperature = 1;
    args.reduction = STEPFUSE_REDUCTION_BATCHMEAN;
    args.dloss.value = 1;
    return args;
  }

  static LinearJsdCall parse(const Args& args, Arguments& check) {
    const Tensor x = check.input("x", args.x);
    LinearJsdCall op;
    op.parse_heads(args, check, x);
    op.parse_options(args, check, x);
    op.parse_results(args, check, x.leading_shape());
    return op;
  }

 private:
  void parse_heads(const Args& args, Arguments& check, const Tensor& x) {
    const Tensor weight = check.input("weight", args.weight);
    const Tensor teacher_x = check.input("teacher_x", args.teacher_x);
    const Tensor teacher_weight = check.input("teacher_weight", args.teacher_weight);
    const Tensor dx = check.output("dx", args.dx);
    const Tensor dweight = check.output("dweight", args.dweight);
    student = LinearHead::parse(x, weight, dx, dweight, args.accumulate);
    check_below_2_31(x, x.row_count(), "tokens");
    if (student.vocab == 0)
      invalid(Fault::kShape, "weight", " has shape ", weight.shape(), ", an empty vocabulary");
    if (student.vocab > Tensor::kMaxWidth) {
      unsupported(Fault::kShape, "weight", " has a vocabulary of ", student.vocab,
                  ", beyond the limit of 2^30");
    }
    teacher = LinearHead::parse(teacher_x.of({x.dtype()}), teacher_weight);
    teacher_x.shaped_as_rows_of(x, teacher.hidden);
    teacher_weight.shaped({student.vocab, teacher.hidden});
  }

  void parse_options(const Args& args, Arguments& check, const Tensor& x) {
    loss.reduction = RowReduction::parse(check.input("row_mask", args.row_mask), x);
    loss.formula = Jsd(number("beta", args.beta, 0, 1));
    loss.inverse_temperature = parse_inverse_temperature(args.temperature);
    if (args.reduction == STEPFUSE_REDUCTION_BATCHMEAN) {
      loss.reduction.divide_by(x.row_count());
    } else if (args.reduction != STEPFUSE_REDUCTION_SUM &&
               args.reduction != STEPFUSE_REDUCTION_NONE) {
      invalid(Fault::kValue, "reduction", " is ", args.reduction,
              ", expected BATCHMEAN, SUM or NONE");
    }
    loss.dloss = check.scalar("dloss", args.dloss);
  }

  // The forward pass's losses, or the backward pass's gradient of them.
  void parse_results(const Args& args, Arguments& check, Shape tokens) {
    const bool by_token = args.reduction == STEPFUSE_REDUCTION_NONE;
    if constexpr (requires { args.dtoken_loss; }) {
      const Tensor dtoken_loss = check.input("dtoken_loss", args.dtoken_loss);
      if (!by_token) dtoken_loss.absent_because("it is for reduction NONE");
      loss.dtoken_loss = dtoken_loss.floating().shaped(tokens).values();
    } else {
      const Tensor total = check.output("loss", args.loss);
      if (by_token) total.absent_because("with reduction NONE the result is token_loss");
      total_loss = total.f32().single().values();
      loss.token_loss = check.output("token_loss", args.token_loss).f32().shaped(tokens).values();
    }
  }
};

using LinearJsdForward = LinearJsdCall<stepfuse_linear_jsd_forward_args>;
using LinearJsdBackward = LinearJsdCall<stepfuse_linear_jsd_backward_args>;

}  // namespace

LinearJsd::Operands LinearJsd::take_operands(Workspace& workspace, Backend backend) const {
  Operands operands{loss, student, teacher, InvertDivisor(loss.reduction, workspace, backend),
                    TotalLoss(loss.reduction, loss.token_loss, total_loss, workspace, backend)};
  operands.loss.token_loss = operands.total.row_loss;
  operands.loss.stats = workspace.take<JsdTokenStats>(loss.reduction.rows);
  operands.student.take_scratch(workspace);
  operands.teacher.take_scratch(workspace);
  return operands;
}

ChunkProblem LinearJsd::chunk_problem(Backend backend) const {
  const JsdTile::Pass last_pass = wants_gradient() ? JsdTile::kDifferentiate : JsdTile::kSum;
  ChunkProblem problem = student.chunk_problem(backend, loss.reduction.rows, last_pass + 1);
  problem.has_teacher = true;
  return problem;
}

WorkspaceSize LinearJsd::workspace(Backend backend) const {
  if (!has_work()) return {};
  Workspace counter;
  take_operands(counter, backend);
  const WorkspaceSize chunks = chunk_workspace(chunk_problem(backend));
  return {counter.used() + chunks.least, counter.used() + chunks.preferred};
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_linear_jsd_forward, LinearJsdForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_linear_jsd_backward, LinearJsdBackward)
