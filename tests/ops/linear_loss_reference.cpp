#include "ops/linear_loss_reference.h"

#include "ops/loss_reference.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_linear_cross_entropy_forward_args;

// The header's limit on how often a 16-bit dweight is rounded.
constexpr int64_t kMostRoundings = 8;

struct LinearReference {
  LossReference loss;
  Refs dx;
  Refs dweight;
  Refs dbias;
};

// The head's tensors as they were before the last call. An F32 weight is rounded to T first.
struct Head {
  Head(const Rig& rig, const ForwardArgs& args)
      : dtype(args.x.dtype),
        tokens(Count(args.target)),
        vocab(args.weight.shape[0]),
        hidden(Width(args.weight)),
        x(rig.Before(args.x)),
        weight(rig.Before(args.weight)),
        bias(rig.BeforeOr(args.bias, vocab, 0)),
        products(tokens * vocab) {
    for (double& value : weight) value = Round(dtype, value);
    for (int64_t i = 0; i < tokens * vocab; ++i) {
      const double* const row = x.data() + i / vocab * hidden;
      const double* const column = weight.data() + i % vocab * hidden;
      Ref dot;
      for (int64_t h = 0; h < hidden; ++h) dot += row[h] * column[h];
      products[i] = dot;
    }
  }

  Refs Logits(bool rounded) const {
    Refs logits = products;
    for (int64_t i = 0; i < tokens * vocab; ++i) {
      logits[i] = (rounded ? Round(dtype, logits[i]) : logits[i]) + bias[i % vocab];
    }
    return logits;
  }

  Dtype dtype;
  int64_t tokens;
  int64_t vocab;
  int64_t hidden;
  Values x;
  Values weight;
  Values bias;
  Refs products;
};

// With `rounded`, the logits, their gradients and as many chunk sums as are allowed are rounded.
LinearReference Reference(const Rig& rig, const ForwardArgs& args, const LossUpstream& upstream,
                          const Head& head, bool rounded) {
  const int64_t vocab = head.vocab, hidden = head.hidden;
  LinearReference result{CrossEntropyReference(rig, WithLossOptions(args, LossOptions{}), upstream,
                                               head.Logits(rounded), vocab, args.max_kept_tokens),
                         Refs(head.tokens * hidden),
                         rig.StartOfSum(args.dweight, vocab * hidden, args.accumulate),
                         rig.StartOfSum(args.dbias, vocab, args.accumulate)};
  if (!IsGiven(args.dx) && !IsGiven(args.dweight) && !IsGiven(args.dbias)) return result;

  const int64_t chunk_tokens = (head.tokens + kMostRoundings - 1) / kMostRoundings;
  for (int64_t token = 0; token < head.tokens; ++token) {
    if (rounded && IsGiven(args.dweight) && token % chunk_tokens == 0) {
      for (Ref& sum : result.dweight) sum = Round(args.dweight.dtype, sum);
    }
    if (result.loss.is_ignored[token]) continue;
    for (int64_t j = 0; j < vocab; ++j) {
      const Ref exact = result.loss.dlogits[token * vocab + j];
      const Ref dlogit = rounded ? Round(head.dtype, exact) : exact;
      result.dbias[j] += dlogit;
      for (int64_t h = 0; h < hidden; ++h) {
        result.dx[token * hidden + h] += dlogit * head.weight[j * hidden + h];
        result.dweight[j * hidden + h] += dlogit * head.x[token * hidden + h];
      }
    }
  }
  // An invalid token spoils its own row of dx; how far it spreads into these is left open.
  if (result.loss.invalid_count > 0) {
    result.dweight.assign(vocab * hidden, kUnspecified);
    result.dbias.assign(vocab, kUnspecified);
  }
  return result;
}

void Verify(Rig& rig, const ForwardArgs& args, const LossUpstream& upstream) {
  const Head head(rig, args);
  const bool rounds_midway = head.dtype != kF32;
  const LinearReference want = Reference(rig, args, upstream, head, false);
  const LinearReference rounded =
      rounds_midway ? Reference(rig, args, upstream, head, true) : LinearReference{};
  ExpectLossOutputs(rig, WithLossOutputs(args, LossOutputs{}), want.loss,
                    rounds_midway ? &rounded.loss : nullptr,
                    Ulp(head.dtype, 1) / 2 + kRelativeError);
  rig.ExpectClose(args.dx, want.dx, rounded.dx);
  rig.ExpectClose(args.dweight, want.dweight, rounded.dweight);
  rig.ExpectClose(args.dbias, want.dbias, rounded.dbias);
}

}  // namespace

void VerifyLinearForward(Rig& rig, const ForwardArgs& args) { Verify(rig, args, {}); }

// The backward pass is a forward one that is given the lse and asked for gradients alone.
void VerifyLinearBackward(Rig& rig, const stepfuse_linear_cross_entropy_backward_args& args) {
  Verify(rig, WithHead(args, WithLossOptions(args, ForwardArgs{})), {args.lse, args.dtoken_loss});
}

}  // namespace stepfuse::test
