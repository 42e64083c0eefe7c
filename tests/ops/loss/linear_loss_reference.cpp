#include "ops/loss/linear_loss_reference.h"

#include "ops/loss/linear_head_reference.h"
#include "ops/loss/loss_reference.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_linear_cross_entropy_forward_args;

struct LinearReference {
  LossReference loss;
  Refs dx;
  Refs dweight;
  Refs dbias;
};

// With `rounded`, the logits, their gradients and as many chunk sums as are allowed are rounded.
LinearReference Reference(const OpTester& test, const ForwardArgs& args,
                          const LossUpstream& upstream, const HeadReference& head, bool rounded) {
  const int64_t vocab = args.weight.shape[0], hidden = Width(args.weight);
  const Values bias = test.BeforeOr(args.bias, vocab, 0);
  Refs logits = head.Logits(rounded);
  for (size_t i = 0; i < logits.size(); ++i) logits[i] += bias[i % vocab];
  LinearReference result;
  result.loss = CrossEntropyReference(test, WithLossOptions(args, LossOptions{}), upstream,
                                      std::move(logits), vocab, args.max_kept_tokens);
  if (!IsGiven(args.dx) && !IsGiven(args.dweight) && !IsGiven(args.dbias)) return result;

  HeadGradients gradients =
      head.Gradients(test, result.loss.dlogits, args.dweight, args.accumulate, rounded);
  result.dx = std::move(gradients.dx);
  result.dweight = std::move(gradients.dweight);
  result.dbias = test.StartOfSum(args.dbias, vocab, args.accumulate);
  for (int64_t j = 0; j < vocab; ++j) result.dbias[j] += gradients.dlogit_sums[j];
  // An invalid token corrupts its own row of dx; how far it spreads into these is left open.
  if (result.loss.invalid_count > 0) {
    result.dweight.assign(vocab * hidden, kUnspecified);
    result.dbias.assign(vocab, kUnspecified);
  }
  return result;
}

void Verify(OpTester& test, const ForwardArgs& args, const LossUpstream& upstream) {
  const HeadReference head(test, args.x, args.weight);
  const bool rounds_intermediate = args.x.dtype != kF32;
  const LinearReference want = Reference(test, args, upstream, head, false);
  const LinearReference rounded =
      rounds_intermediate ? Reference(test, args, upstream, head, true) : LinearReference{};
  ExpectLossOutputs(test, WithLossOutputs(args, LossOutputs{}), want.loss,
                    rounds_intermediate ? &rounded.loss : nullptr,
                    Ulp(args.x.dtype, 1) / 2 + kRelativeError);
  test.ExpectClose(args.dx, want.dx, rounded.dx);
  test.ExpectClose(args.dweight, want.dweight, rounded.dweight);
  test.ExpectClose(args.dbias, want.dbias, rounded.dbias);
}

}  // namespace

void VerifyLinearForward(OpTester& test, const ForwardArgs& args) { Verify(test, args, {}); }

// The backward pass is a forward one that is given the lse and asked for gradients alone.
void VerifyLinearBackward(OpTester& test, const stepfuse_linear_cross_entropy_backward_args& args) {
  Verify(test, WithHead(args, WithLossOptions(args, ForwardArgs{})), {args.lse, args.dtoken_loss});
}

}  // namespace stepfuse::test
