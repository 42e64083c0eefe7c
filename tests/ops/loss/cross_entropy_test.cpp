#include <numeric>

#include "ops/loss/loss_reference.h"
#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_cross_entropy_forward_args;
using BackwardArgs = stepfuse_cross_entropy_backward_args;

void VerifyForward(OpTester& test, const ForwardArgs& args) {
  const LossReference want =
      CrossEntropyReference(test, WithLossOptions(args, LossOptions{}), {},
                            AsRefs(test.Before(args.logits)), Width(args.logits));
  // In fp32 a softcap can make two close logits equal.
  const double logit_error = args.softcap > 0 ? 1e-6 : 0;
  ExpectLossOutputs(test, WithLossOutputs(args, LossOutputs{}), want, nullptr, logit_error);
  test.ExpectClose(args.dlogits, want.dlogits);
}

void VerifyBackward(OpTester& test, const BackwardArgs& args) {
  const LossReference want = CrossEntropyReference(
      test, WithLossOptions(args, LossOptions{}), {args.lse, args.dtoken_loss},
      AsRefs(test.Before(args.logits)), Width(args.logits));
  test.ExpectClose(args.dlogits, want.dlogits);
}

const auto kForward =
    OPERATOR(cross_entropy_forward, VerifyForward, INPUT(logits), LOSS_OPTION_FIELDS,
             LOSS_OUTPUT_FIELDS, OPTION(dloss, 1), OUTPUT(dlogits));

const auto kBackward =
    OPERATOR(cross_entropy_backward, VerifyBackward, INPUT(logits), LOSS_OPTION_FIELDS, INPUT(lse),
             OPTION(dloss, 1), INPUT(dtoken_loss), OUTPUT(dlogits));

ForwardArgs Forward(OpTester& test, const Tensor& logits, const LossOptions& options) {
  const LossOutputs outputs = DrawLossOutputs(test, options, test.Gives(0.8));
  ForwardArgs args = WithLossOutputs(outputs, WithLossOptions(options, kForward.Defaults()));
  args.logits = logits;
  if (test.Gives()) args.dlogits = test.OutputOver({logits});
  return args;
}

BackwardArgs Backward(OpTester& test, const ForwardArgs& forward) {
  BackwardArgs args = kBackward.From(kForward(forward));
  args.dtoken_loss = DrawTokenGradient(test, WithLossOptions(forward, LossOptions{}));
  args.dlogits = test.Gives(0.95) ? test.OutputOver({args.logits}) : kAbsent;
  return args;
}

void CheckBothForms(OpTester& test, const ForwardArgs& forward) {
  const bool logits_are_lost = forward.dlogits.data == forward.logits.data;
  test.Check(kForward(forward));
  if (!IsGiven(forward.lse)) return;
  if (logits_are_lost) test.Write(forward.logits, test.Before(forward.logits));
  test.Check(kBackward(Backward(test, forward)));
}

void ExerciseCrossEntropy(OpTester& test, Dtype dtype, const Shape& shape) {
  const Tensor logits = test.Normal(dtype, shape, -1, test.random().OneOf({0.1, 3.0}));
  CheckBothForms(test,
                 Forward(test, logits, DrawLossOptions(test, dtype, Leading(shape), shape.back())));
}

TEST_ROW_OPERATOR(CrossEntropy, ExerciseCrossEntropy);

// A plain loss of one row of logits for each target.
ForwardArgs Plain(OpTester& test, Dtype dtype, int64_t vocab, const Values& logits,
                  const Values& targets, stepfuse_reduction reduction = STEPFUSE_REDUCTION_MEAN) {
  const int64_t tokens = targets.size();
  const LossOptions options = PlainLoss(test, {tokens}, targets, reduction);
  return Forward(test, test.Input(dtype, {tokens, vocab}, logits), options);
}

TEST_P(CrossEntropy, CountsNoPaddingInARaggedVocabulary) {
  for (const auto& [vocab, loss] : {std::pair{1, 0.0}, {7, 1.945910}, {50257, 10.824905}}) {
    OpTester test = MakeTester();
    const ForwardArgs args = Plain(test, kF32, vocab, {0}, {0, vocab - 1.0});
    CheckBothForms(test, args);
    test.ExpectValues(args.loss, {loss}, 1e-5);
    test.ExpectValues(args.prediction, {0});
    const Values row = test.After(Slice(args.dlogits, 0, 1, 1));
    EXPECT_NEAR(std::accumulate(row.begin(), row.end(), 0.0), 0, 1e-5);
  }
}

TEST_P(CrossEntropy, IsZeroWhenEveryTokenIsIgnored) {
  for (const auto reduction :
       {STEPFUSE_REDUCTION_MEAN, STEPFUSE_REDUCTION_SUM, STEPFUSE_REDUCTION_NONE}) {
    OpTester test = MakeTester();
    ForwardArgs args =
        Plain(test, kBF16, 100, {1, kNan, -kInfinity}, {-100, -100, -100}, reduction);
    args.z_loss_scale = 0.1;
    CheckBothForms(test, args);
    for (const Tensor& view : {args.loss, args.token_loss, args.dlogits})
      test.ExpectValues(view, {0});
  }
}

TEST_P(CrossEntropy, IsZeroOverADenominatorThatHoldsZero) {
  OpTester test = MakeTester();
  ForwardArgs args = Plain(test, kF32, 8, {1, 2, 3}, {0, 5});
  args.denominator = test.Scalar(0, kI64);
  CheckBothForms(test, args);
  for (const Tensor& view : {args.loss, args.dlogits}) test.ExpectValues(view, {0});
}

TEST_P(CrossEntropy, CountsTargetsOutsideTheVocabulary) {
  for (const int64_t vocab : {8, 5000, 70001}) {
    OpTester test = MakeTester();
    const Values targets = {1.0 * vocab, 3, -1, -100, 0x1p32 + 1};
    const ForwardArgs args = Plain(test, kBF16, vocab, {1, 2, 3}, targets, STEPFUSE_REDUCTION_SUM);
    test.Write(args.invalid_count, {10});
    test.AllowNan();
    CheckBothForms(test, args);
    test.ExpectValues(args.loss, {kNan});
    test.ExpectValues(args.invalid_count, {13});
  }
}

TEST_P(CrossEntropy, AddsUpOverMicroBatchesThatShareADenominator) {
  // With logits (0, x) and target 0, the loss is log(1 + e^x).
  Values logits = {0, std::log(std::expm1(8.0))};
  for (int token = 1; token < 8; ++token)
    logits.insert(logits.end(), {0, std::log(std::expm1(1.0))});
  OpTester test = MakeTester();
  const ForwardArgs whole = Plain(test, kF32, 2, logits, Values(8, 0));
  test.Check(kForward(whole));
  test.ExpectValues(whole.loss, {1.875}, 1e-5);

  double loss = 0;
  for (const auto& [first, count] : {std::pair{0, 1}, {1, 7}}) {
    ForwardArgs part = Forward(test, Slice(whole.logits, 0, first, count),
                               {.target = Slice(whole.target, 0, first, count)});
    part.denominator = test.Scalar(8, kI32);
    test.Check(kForward(part));
    test.ExpectValues(part.dlogits, test.After(Slice(whole.dlogits, 0, first, count)), 1e-7);
    loss += test.After(part.loss)[0];
  }
  EXPECT_NEAR(loss, 1.875, 1e-5);
}

// On a GPU, by a block, by clusters of several sizes, and in two stages.
TEST_P(CrossEntropy, AddsUpAnyNumberOfTokens) {
  uint64_t seed = 0;
  for (const int64_t tokens : {1024, 1025, 2500, 4097, 8192, 8193}) {
    for (int draw = 0; draw < 3; ++draw) {
      OpTester test = MakeTester({.seed = ++seed});
      ExerciseCrossEntropy(test, test.random().FloatDtype(), {tokens, 5});
    }
  }
}

TEST_P(CrossEntropy, SubtractsBeforeRounding) {
  OpTester test = MakeTester();
  const ForwardArgs forward = Plain(test, kBF16, 2, {8, 0}, {0});
  test.Check(kForward(forward));
  const BackwardArgs backward = Backward(test, forward);
  test.Check(kBackward(backward));
  for (const Tensor& dlogits : {forward.dlogits, backward.dlogits}) {
    test.ExpectValues(dlogits, {-3.3535e-4, 3.3535e-4}, 3.3535e-6);
  }
}

TEST_P(CrossEntropy, IsZeroWhereOnlyTheTargetOfALargeRowIsFinite) {
  constexpr int64_t kVocab = 151936;
  for (const int64_t target : {int64_t{0}, kVocab / 2, kVocab - 1}) {
    Values logits(kVocab, -kInfinity);
    logits[target] = 3;
    OpTester test = MakeTester();
    const ForwardArgs args = Plain(test, kF32, kVocab, logits, {1.0 * target});
    CheckBothForms(test, args);
    for (const Tensor& view : {args.loss, args.dlogits}) test.ExpectValues(view, {0});
  }
}

TEST_P(CrossEntropy, TakesInfiniteLogits) {
  OpTester test = MakeTester();
  ForwardArgs args = Plain(test, kF32, 4, {1, -kInfinity, 2, 0}, {0, 1}, STEPFUSE_REDUCTION_NONE);
  CheckBothForms(test, args);
  args.label_smoothing = 0.1;
  CheckBothForms(test, args);
  test.ExpectValues(args.token_loss, {kInfinity});

  args.softcap = 5;
  test.Write(args.logits, {kInfinity, -kInfinity, 2, 0});
  CheckBothForms(test, args);
}

TEST_P(CrossEntropy, IgnoresAShiftOfTheWholeRow) {
  for (const double shift : {-1e4, 1e4}) {
    OpTester test = MakeTester();
    CheckBothForms(test,
                   Plain(test, kF32, 1000, test.random().Normal(3000, shift, 2), {0, 500, 999}));
  }
}

TEST_P(CrossEntropy, PredictsTheLowestOfEqualLogits) {
  for (const int64_t vocab : {40, 4096, 70000}) {
    Values logits(vocab, 0);
    logits[vocab / 3] = logits[vocab / 3 + 1] = logits[vocab / 2] = logits[vocab - 1] = 2;
    OpTester test = MakeTester();
    const ForwardArgs args = Plain(test, kBF16, vocab, logits, {0});
    test.Check(kForward(args));
    test.ExpectValues(args.prediction, {std::floor(vocab / 3.0)});
  }
}

TEST_P(CrossEntropy, RefusesBadArguments) {
  OpTester test = MakeTester();
  ForwardArgs args = Plain(test, kBF16, 8, {0}, {0, 1, 2});
  EXPECT_INVALID(test, kForward, args, target, kAbsent);
  EXPECT_INVALID(test, kForward, args, target, test.Normal(kF32, {3}));
  EXPECT_INVALID(test, kForward, args, label_smoothing, 1.5);
  EXPECT_INVALID(test, kForward, args, label_smoothing, kNan);
  EXPECT_INVALID(test, kForward, args, softcap, -1);
  EXPECT_INVALID(test, kForward, args, reduction, STEPFUSE_REDUCTION_BATCHMEAN);
  EXPECT_INVALID(test, kForward, args, reduction, 4);
  EXPECT_INVALID(test, kForward, args, loss, WithDtype(args.loss, kBF16));
  EXPECT_INVALID(test, kForward, args, lse, args.token_loss);
  const BackwardArgs backward = Backward(test, args);
  EXPECT_INVALID(test, kBackward, backward, lse, kAbsent);
  EXPECT_INVALID(test, kBackward, backward, reduction, STEPFUSE_REDUCTION_BATCHMEAN);
  EXPECT_INVALID(test, kBackward, backward, dtoken_loss, test.Normal(kF32, {3}));

  args = Plain(test, kBF16, 8, {0}, {0, 1, 2}, STEPFUSE_REDUCTION_NONE);
  EXPECT_INVALID(test, kForward, args, loss, test.Output(kF32, {}));
  EXPECT_INVALID(test, kForward, args, denominator, test.Scalar(3));
}

TEST_P(CrossEntropy, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  OpTester test = MakeTester({.batch_rows = 14136});
  LossOptions options = PlainLoss(test, {kTailRows}, {1, 151935, 70000}, STEPFUSE_REDUCTION_MEAN);
  options.ignore_index = 0;  // the target of every earlier row
  CheckBothForms(test, Forward(test, test.Normal(kBF16, {kTailRows, 151936}), options));
}

}  // namespace
}  // namespace stepfuse::test
