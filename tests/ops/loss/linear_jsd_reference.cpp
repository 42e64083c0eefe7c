#include "ops/loss/linear_jsd_reference.h"

#include "ops/loss/divergence_reference.h"
#include "ops/loss/linear_head_reference.h"
#include "ops/loss/loss_reference.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_linear_jsd_forward_args;

struct Distillation {
  Refs token_loss;
  Refs loss_terms;  // each token's part in the loss
  HeadGradients gradients;
};

Refs LogSoftmax(const Ref* logits, int64_t vocab, double temperature) {
  Values row(vocab);
  for (int64_t j = 0; j < vocab; ++j) row[j] = logits[j].value / temperature;
  const Ref lse = AsLogarithm(LogSumExp(row));
  Refs result(vocab);
  for (int64_t j = 0; j < vocab; ++j) result[j] = logits[j] / temperature - lse;
  return result;
}

// With `rounded`, the logits, their gradients and as many chunk sums as are allowed are rounded.
Distillation Reference(const OpTester& test, const ForwardArgs& args, const Tensor& dtoken_loss,
                       const HeadReference& student, const HeadReference& teacher, bool rounded) {
  const int64_t tokens = Count(Leading(ShapeOf(args.x))), vocab = args.weight.shape[0];
  const Values mask = test.BeforeOr(args.row_mask, tokens, 1);
  const Values upstream = test.BeforeOr(dtoken_loss, tokens, 1);
  const bool is_mean = args.reduction == STEPFUSE_REDUCTION_BATCHMEAN;
  const double share = is_mean ? InverseDivisor(test, args.row_mask, tokens) : 1;
  const double scale = test.Before(args.dloss) * share / args.temperature;
  const Refs logits = student.Logits(rounded), teacher_logits = teacher.Logits(rounded);

  Distillation result{Refs(tokens), Refs(tokens), {}};
  Refs dlogits(tokens * vocab);
  for (int64_t token = 0; token < tokens; ++token) {
    if (mask[token] == 0) continue;
    const Refs x = LogSoftmax(&logits[token * vocab], vocab, args.temperature);
    const Refs target = LogSoftmax(&teacher_logits[token * vocab], vocab, args.temperature);
    Ref* const gradient = &dlogits[token * vocab];
    Ref sum_of_dx;
    for (int64_t j = 0; j < vocab; ++j) {
      const DivergenceRefs element = JsdReference(x[j], target[j], args.beta);
      result.token_loss[token] += element.loss;
      gradient[j] = element.dx;
      sum_of_dx += element.dx;
    }
    result.loss_terms[token] = share * result.token_loss[token];
    for (int64_t j = 0; j < vocab; ++j) {
      gradient[j] = scale * upstream[token] * (gradient[j] - std::exp(x[j].value) * sum_of_dx);
    }
  }
  if (IsGiven(args.dx) || IsGiven(args.dweight)) {
    result.gradients = student.Gradients(test, dlogits, args.dweight, args.accumulate, rounded);
  }
  return result;
}

void Verify(OpTester& test, const ForwardArgs& args, const Tensor& dtoken_loss) {
  const HeadReference student(test, args.x, args.weight);
  const HeadReference teacher(test, args.teacher_x, args.teacher_weight);
  const Distillation want = Reference(test, args, dtoken_loss, student, teacher, false);
  Distillation rounded;
  if (args.x.dtype == kF32) {
    test.ExpectClose(args.token_loss, want.token_loss);
  } else {
    rounded = Reference(test, args, dtoken_loss, student, teacher, true);
    test.ExpectCloseInNorm(args.token_loss, want.token_loss, rounded.token_loss,
                           std::ssize(want.token_loss));
  }
  ExpectTotal(test, args.loss, want.loss_terms, rounded.loss_terms);
  test.ExpectClose(args.dx, want.gradients.dx, rounded.gradients.dx);
  test.ExpectClose(args.dweight, want.gradients.dweight, rounded.gradients.dweight);
}

}  // namespace

void VerifyLinearJsdForward(OpTester& test, const ForwardArgs& args) {
  Verify(test, args, kAbsent);
}

// The backward pass is a forward one that is asked for gradients alone.
void VerifyLinearJsdBackward(OpTester& test, const stepfuse_linear_jsd_backward_args& args) {
  Verify(test, WithDistillation(args, ForwardArgs{}), args.dtoken_loss);
}

}  // namespace stepfuse::test
