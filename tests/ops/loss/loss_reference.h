// What the cross-entropies and the log-probabilities share: drawing options, and the reference.
#pragma once

#include "support/op_tester.h"

namespace stepfuse::test {

// The fields that all four argument structs have.
struct LossOptions {
  Tensor target{};
  Tensor class_weight{};
  Tensor token_weight{};
  int64_t ignore_index = -100;
  double label_smoothing = 0;
  double z_loss_scale = 0;
  double softcap = 0;
  stepfuse_reduction reduction = STEPFUSE_REDUCTION_MEAN;
  stepfuse_scalar denominator{};
  stepfuse_scalar dloss{1, kAbsent};
};

// The results that both forward passes have.
struct LossOutputs {
  Tensor loss{};
  Tensor z_loss{};
  Tensor token_loss{};
  Tensor lse{};
  Tensor prediction{};
  Tensor invalid_count{};
};

// What a backward pass is given beside the options. The linear one needs no lse.
struct LossUpstream {
  Tensor lse{};
  Tensor dtoken_loss{};
};

template <typename From, typename To>
To WithLossOptions(const From& from, To to) {
  to.target = from.target;
  to.class_weight = from.class_weight;
  to.token_weight = from.token_weight;
  to.ignore_index = from.ignore_index;
  to.label_smoothing = from.label_smoothing;
  to.z_loss_scale = from.z_loss_scale;
  to.softcap = from.softcap;
  to.reduction = from.reduction;
  to.denominator = from.denominator;
  to.dloss = from.dloss;
  return to;
}

template <typename From, typename To>
To WithLossOutputs(const From& from, To to) {
  to.loss = from.loss;
  to.z_loss = from.z_loss;
  to.token_loss = from.token_loss;
  to.lse = from.lse;
  to.prediction = from.prediction;
  to.invalid_count = from.invalid_count;
  return to;
}

// A plain loss of these targets, repeated to fill `tokens`.
LossOptions PlainLoss(OpTester& test, const Shape& tokens, const Values& targets,
                      stepfuse_reduction reduction);
Tensor DrawTargets(OpTester& test, const Shape& tokens, int64_t vocab, int64_t ignore_index);
// A max_kept_tokens that these targets keep to.
int64_t DrawKeptBound(OpTester& test, const Tensor& target, int64_t ignore_index);
LossOptions DrawLossOptions(OpTester& test, Dtype dtype, const Shape& tokens, int64_t vocab);
// With `for_backward`, lse is among them.
LossOutputs DrawLossOutputs(OpTester& test, const LossOptions& options, bool for_backward);
// dtoken_loss, where the reduction allows one.
Tensor DrawTokenGradient(OpTester& test, const LossOptions& options);

// Whatever cancelled in making x is still part of the result's size.
Ref Softcapped(Ref x, double softcap);

struct LossReference {
  Refs z;        // [tokens, vocab]: the logits after the softcap
  Refs dlogits;  // [tokens, vocab]
  Refs token_loss;
  Refs lse;
  Refs loss_terms;  // each token's part in the loss
  Refs z_loss_terms;
  std::vector<bool> is_ignored;
  int64_t invalid_count = 0;
};

// Of `logits` [tokens, vocab], with the tensors as they were before the last call. A forward pass
// has no `upstream`.
LossReference CrossEntropyReference(const OpTester& test, const LossOptions& options,
                                    const LossUpstream& upstream, Refs logits, int64_t vocab,
                                    int64_t max_kept_tokens = -1);

// With rounded logits, a total may be off by twice what the rounding does to it and to its terms.
void ExpectTotal(OpTester& test, const Tensor& view, const Refs& terms, const Refs& rounded_terms);

// `rounded` is the reference of logits that were rounded to 16 bits, or null. A prediction may be a
// class whose z is within `logit_error` of the largest, relative to their sizes.
void ExpectLossOutputs(OpTester& test, const LossOutputs& outputs, const LossReference& want,
                       const LossReference* rounded, double logit_error);

}  // namespace stepfuse::test

// For OPERATOR().
#define LOSS_OPTION_FIELDS                                                             \
  INPUT(target), INPUT(class_weight), INPUT(token_weight), OPTION(ignore_index, -100), \
      OPTION(label_smoothing, 0), OPTION(z_loss_scale, 0), OPTION(softcap, 0),         \
      OPTION(reduction, STEPFUSE_REDUCTION_MEAN), OPTION(denominator, 0)
#define LOSS_OUTPUT_FIELDS                                                           \
  OUTPUT(loss), OUTPUT(z_loss), OUTPUT(token_loss), OUTPUT(lse), OUTPUT(prediction), \
      OUTPUT(invalid_count)
