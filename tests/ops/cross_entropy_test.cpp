#include <numeric>

#include "ops/loss_reference.h"
#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_cross_entropy_forward_args;
using BackwardArgs = stepfuse_cross_entropy_backward_args;

void VerifyForward(Rig& rig, const ForwardArgs& args) {
  const LossReference want =
      CrossEntropyReference(rig, WithLossOptions(args, LossOptions{}), {},
                            AsRefs(rig.Before(args.logits)), Width(args.logits));
  // In fp32 a softcap can make two close logits equal.
  const double logit_error = args.softcap > 0 ? 1e-6 : 0;
  ExpectLossOutputs(rig, WithLossOutputs(args, LossOutputs{}), want, nullptr, logit_error);
  rig.ExpectClose(args.dlogits, want.dlogits);
}

void VerifyBackward(Rig& rig, const BackwardArgs& args) {
  const LossReference want =
      CrossEntropyReference(rig, WithLossOptions(args, LossOptions{}), {args.lse, args.dtoken_loss},
                            AsRefs(rig.Before(args.logits)), Width(args.logits));
  rig.ExpectClose(args.dlogits, want.dlogits);
}

const auto kForward =
    OPERATOR(cross_entropy_forward, VerifyForward, INPUT(logits), LOSS_OPTION_FIELDS,
             LOSS_OUTPUT_FIELDS, OPTION(dloss, 1), OUTPUT(dlogits));

const auto kBackward =
    OPERATOR(cross_entropy_backward, VerifyBackward, INPUT(logits), LOSS_OPTION_FIELDS, INPUT(lse),
             OPTION(dloss, 1), INPUT(dtoken_loss), OUTPUT(dlogits));

ForwardArgs Forward(Rig& rig, const Tensor& logits, const LossOptions& options) {
  const LossOutputs outputs = DrawLossOutputs(rig, options, rig.Gives(0.8));
  ForwardArgs args = WithLossOutputs(outputs, WithLossOptions(options, kForward.Defaults()));
  args.logits = logits;
  if (rig.Gives()) args.dlogits = rig.OutputOver({logits});
  return args;
}

BackwardArgs Backward(Rig& rig, const ForwardArgs& forward) {
  BackwardArgs args = WithLossOptions(forward, kBackward.Defaults());
  args.logits = forward.logits;
  args.lse = forward.lse;
  args.dtoken_loss = DrawTokenGradient(rig, WithLossOptions(forward, LossOptions{}));
  if (rig.Gives(0.95)) args.dlogits = rig.OutputOver({args.logits});
  return args;
}

void CheckBothForms(Rig& rig, const ForwardArgs& forward) {
  const bool logits_are_lost = forward.dlogits.data == forward.logits.data;
  rig.Check(kForward(forward));
  if (!IsGiven(forward.lse)) return;
  if (logits_are_lost) rig.Write(forward.logits, rig.Before(forward.logits));
  rig.Check(kBackward(Backward(rig, forward)));
}

void ExerciseCrossEntropy(Rig& rig, Dtype dtype, const Shape& shape) {
  const Tensor logits = rig.Bell(dtype, shape, -1, rig.random().OneOf({0.1, 3.0}));
  CheckBothForms(rig,
                 Forward(rig, logits, DrawLossOptions(rig, dtype, Leading(shape), shape.back())));
}

TEST_ROW_OPERATOR(CrossEntropy, ExerciseCrossEntropy);

// A plain loss of one row of logits for each target.
ForwardArgs Plain(Rig& rig, Dtype dtype, int64_t vocab, const Values& logits, const Values& targets,
                  stepfuse_reduction reduction = STEPFUSE_REDUCTION_MEAN) {
  const int64_t tokens = targets.size();
  const LossOptions options = PlainLoss(rig, {tokens}, targets, reduction);
  return Forward(rig, rig.Input(dtype, {tokens, vocab}, logits), options);
}

TEST_P(CrossEntropy, CountsNoPaddingInARaggedVocabulary) {
  for (const auto& [vocab, loss] : {std::pair{1, 0.0}, {7, 1.945910}, {50257, 10.824905}}) {
    Rig rig = MakeRig();
    const ForwardArgs args = Plain(rig, kF32, vocab, {0}, {0, vocab - 1.0});
    CheckBothForms(rig, args);
    rig.ExpectValues(args.loss, {loss}, 1e-5);
    rig.ExpectValues(args.prediction, {0});
    const Values row = rig.After(Slice(args.dlogits, 0, 1, 1));
    EXPECT_NEAR(std::accumulate(row.begin(), row.end(), 0.0), 0, 1e-5);
  }
}

TEST_P(CrossEntropy, IsZeroWhenEveryTokenIsIgnored) {
  for (const auto reduction :
       {STEPFUSE_REDUCTION_MEAN, STEPFUSE_REDUCTION_SUM, STEPFUSE_REDUCTION_NONE}) {
    Rig rig = MakeRig();
    ForwardArgs args = Plain(rig, kBF16, 100, {1, kNan, -kInfinity}, {-100, -100, -100}, reduction);
    args.z_loss_scale = 0.1;
    CheckBothForms(rig, args);
    for (const Tensor& view : {args.loss, args.token_loss, args.dlogits})
      rig.ExpectValues(view, {0});
  }
}

TEST_P(CrossEntropy, IsZeroOverADenominatorThatHoldsZero) {
  Rig rig = MakeRig();
  ForwardArgs args = Plain(rig, kF32, 8, {1, 2, 3}, {0, 5});
  args.denominator = rig.Scalar(0, kI64);
  CheckBothForms(rig, args);
  for (const Tensor& view : {args.loss, args.dlogits}) rig.ExpectValues(view, {0});
}

TEST_P(CrossEntropy, CountsTargetsOutsideTheVocabulary) {
  for (const int64_t vocab : {8, 5000, 70001}) {
    Rig rig = MakeRig();
    const Values targets = {1.0 * vocab, 3, -1, -100, 0x1p32 + 1};
    const ForwardArgs args = Plain(rig, kBF16, vocab, {1, 2, 3}, targets, STEPFUSE_REDUCTION_SUM);
    rig.Write(args.invalid_count, {10});
    rig.AllowNan();
    CheckBothForms(rig, args);
    rig.ExpectValues(args.loss, {kNan});
    rig.ExpectValues(args.invalid_count, {13});
  }
}

TEST_P(CrossEntropy, AddsUpOverMicroBatchesThatShareADenominator) {
  // With logits (0, x) and target 0, the loss is log(1 + e^x).
  Values logits = {0, std::log(std::expm1(8.0))};
  for (int token = 1; token < 8; ++token)
    logits.insert(logits.end(), {0, std::log(std::expm1(1.0))});
  Rig rig = MakeRig();
  const ForwardArgs whole = Plain(rig, kF32, 2, logits, Values(8, 0));
  rig.Check(kForward(whole));
  rig.ExpectValues(whole.loss, {1.875}, 1e-5);

  double loss = 0;
  for (const auto& [first, count] : {std::pair{0, 1}, {1, 7}}) {
    ForwardArgs part = Forward(rig, Slice(whole.logits, 0, first, count),
                               {.target = Slice(whole.target, 0, first, count)});
    part.denominator = rig.Scalar(8, kI32);
    rig.Check(kForward(part));
    rig.ExpectValues(part.dlogits, rig.After(Slice(whole.dlogits, 0, first, count)), 1e-7);
    loss += rig.After(part.loss)[0];
  }
  EXPECT_NEAR(loss, 1.875, 1e-5);
}

TEST_P(CrossEntropy, SubtractsBeforeRounding) {
  Rig rig = MakeRig();
  const ForwardArgs forward = Plain(rig, kBF16, 2, {8, 0}, {0});
  rig.Check(kForward(forward));
  const BackwardArgs backward = Backward(rig, forward);
  rig.Check(kBackward(backward));
  for (const Tensor& dlogits : {forward.dlogits, backward.dlogits}) {
    rig.ExpectValues(dlogits, {-3.3535e-4, 3.3535e-4}, 3.3535e-6);
  }
}

TEST_P(CrossEntropy, IsZeroWhereOnlyTheTargetOfALargeRowIsFinite) {
  constexpr int64_t kVocab = 151936;
  for (const int64_t target : {int64_t{0}, kVocab / 2, kVocab - 1}) {
    Values logits(kVocab, -kInfinity);
    logits[target] = 3;
    Rig rig = MakeRig();
    const ForwardArgs args = Plain(rig, kF32, kVocab, logits, {1.0 * target});
    CheckBothForms(rig, args);
    for (const Tensor& view : {args.loss, args.dlogits}) rig.ExpectValues(view, {0});
  }
}

TEST_P(CrossEntropy, TakesInfiniteLogits) {
  Rig rig = MakeRig();
  ForwardArgs args = Plain(rig, kF32, 4, {1, -kInfinity, 2, 0}, {0, 1}, STEPFUSE_REDUCTION_NONE);
  CheckBothForms(rig, args);
  args.label_smoothing = 0.1;
  CheckBothForms(rig, args);
  rig.ExpectValues(args.token_loss, {kInfinity});

  args.softcap = 5;
  rig.Write(args.logits, {kInfinity, -kInfinity, 2, 0});
  CheckBothForms(rig, args);
}

TEST_P(CrossEntropy, IgnoresAShiftOfTheWholeRow) {
  for (const double shift : {-1e4, 1e4}) {
    Rig rig = MakeRig();
    CheckBothForms(rig, Plain(rig, kF32, 1000, rig.random().Bell(3000, shift, 2), {0, 500, 999}));
  }
}

TEST_P(CrossEntropy, PredictsTheLowestOfEqualLogits) {
  for (const int64_t vocab : {40, 4096, 70000}) {
    Values logits(vocab, 0);
    logits[vocab / 3] = logits[vocab / 3 + 1] = logits[vocab / 2] = logits[vocab - 1] = 2;
    Rig rig = MakeRig();
    const ForwardArgs args = Plain(rig, kBF16, vocab, logits, {0});
    rig.Check(kForward(args));
    rig.ExpectValues(args.prediction, {std::floor(vocab / 3.0)});
  }
}

TEST_P(CrossEntropy, RefusesBadArguments) {
  Rig rig = MakeRig();
  ForwardArgs args = Plain(rig, kBF16, 8, {0}, {0, 1, 2});
  EXPECT_INVALID(rig, kForward, args, target, kAbsent);
  EXPECT_INVALID(rig, kForward, args, target, rig.Bell(kF32, {3}));
  EXPECT_INVALID(rig, kForward, args, label_smoothing, 1.5);
  EXPECT_INVALID(rig, kForward, args, label_smoothing, kNan);
  EXPECT_INVALID(rig, kForward, args, softcap, -1);
  EXPECT_INVALID(rig, kForward, args, reduction, STEPFUSE_REDUCTION_BATCHMEAN);
  EXPECT_INVALID(rig, kForward, args, reduction, 4);
  EXPECT_INVALID(rig, kForward, args, loss, WithDtype(args.loss, kBF16));
  EXPECT_INVALID(rig, kForward, args, lse, args.token_loss);
  const BackwardArgs backward = Backward(rig, args);
  EXPECT_INVALID(rig, kBackward, backward, lse, kAbsent);
  EXPECT_INVALID(rig, kBackward, backward, reduction, STEPFUSE_REDUCTION_BATCHMEAN);
  EXPECT_INVALID(rig, kBackward, backward, dtoken_loss, rig.Bell(kF32, {3}));

  args = Plain(rig, kBF16, 8, {0}, {0, 1, 2}, STEPFUSE_REDUCTION_NONE);
  EXPECT_INVALID(rig, kForward, args, loss, rig.Output(kF32, {}));
  EXPECT_INVALID(rig, kForward, args, denominator, rig.Scalar(3));
}

TEST_P(CrossEntropy, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  Rig rig = MakeRig({.batch_rows = 14136});
  LossOptions options = PlainLoss(rig, {kTailRows}, {1, 151935, 70000}, STEPFUSE_REDUCTION_MEAN);
  options.ignore_index = 0;  // the target of every earlier row
  CheckBothForms(rig, Forward(rig, rig.Bell(kBF16, {kTailRows, 151936}), options));
}

}  // namespace
}  // namespace stepfuse::test
