#include "ops/loss/linear_loss_reference.h"
#include "ops/loss/loss_reference.h"
#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_linear_cross_entropy_forward_args;
using BackwardArgs = stepfuse_linear_cross_entropy_backward_args;

const auto kForward =
    OPERATOR(linear_cross_entropy_forward, VerifyLinearForward, INPUT(x), INPUT(weight),
             INPUT(bias), LOSS_OPTION_FIELDS, OPTION(max_kept_tokens, -1), LOSS_OUTPUT_FIELDS,
             OPTION(dloss, 1), OUTPUT(dx), OUTPUT(dweight), OUTPUT(dbias), OPTION(accumulate, 0));

const auto kBackward = OPERATOR(
    linear_cross_entropy_backward, VerifyLinearBackward, INPUT(x), INPUT(weight), INPUT(bias),
    LOSS_OPTION_FIELDS, OPTION(max_kept_tokens, -1), INPUT(lse), OPTION(dloss, 1),
    INPUT(dtoken_loss), OUTPUT(dx), OUTPUT(dweight), OUTPUT(dbias), OPTION(accumulate, 0));

// Flat logits show errors of accumulation that peaked ones hide.
constexpr double kFlat = 0.05;
constexpr double kPeaked = 3;

ForwardArgs Forward(OpTester& test, const Tensor& x, const Tensor& weight,
                    const LossOptions& options) {
  const LossOutputs outputs = DrawLossOutputs(test, options, test.Gives(0.8));
  ForwardArgs args = WithLossOutputs(outputs, WithLossOptions(options, kForward.Defaults()));
  args.x = x;
  args.weight = weight;
  return args;
}

// Asks for dx, and for dweight in the weight's dtype.
ForwardArgs WithGradients(OpTester& test, ForwardArgs args) {
  args.dx = test.OutputLike(args.x);
  args.dweight = test.OutputLike(args.weight);
  return args;
}

ForwardArgs DrawForward(OpTester& test, Dtype dtype, const Shape& shape, int64_t vocab,
                        double logit_deviation) {
  Random& random = test.random();
  const int64_t hidden = shape.back();
  const Tensor x = test.Normal(dtype, shape, 0.3, 1);
  const Tensor weight = test.Normal(random.ParameterDtype(dtype), {vocab, hidden}, 0,
                                    logit_deviation / std::sqrt(hidden));
  ForwardArgs args = Forward(test, x, weight, DrawLossOptions(test, dtype, Leading(shape), vocab));
  args.accumulate = random.Chance();
  if (test.Gives()) args.dx = test.OutputLike(x);
  if (test.Gives()) args.dweight = test.ParameterGradient(dtype, {vocab, hidden}, args.accumulate);
  if (test.Gives(0.5)) {
    args.bias = test.Normal(random.ParameterDtype(dtype), {vocab}, 0, logit_deviation / 3);
    if (test.Gives()) args.dbias = test.ParameterGradient(dtype, {vocab}, args.accumulate);
  }
  if (random.Chance()) {
    const Values targets = test.After(args.target);
    const int64_t ignored = std::count(targets.begin(), targets.end(), args.ignore_index);
    args.max_kept_tokens = targets.size() - ignored + random.OneOf({0, 0, 3, 1000});
  }
  return args;
}

// Checks the one-pass form, and returns the backward call for the same gradients. They are put back
// as they were before it.
BackwardArgs CheckOnePass(OpTester& test, const ForwardArgs& forward) {
  test.Check(kForward(forward));
  for (const Tensor& gradient : {forward.dx, forward.dweight, forward.dbias}) {
    test.Write(gradient, test.Before(gradient));
  }
  BackwardArgs args = WithHead(forward, WithLossOptions(forward, kBackward.Defaults()));
  args.lse = forward.lse;
  args.dtoken_loss = DrawTokenGradient(test, WithLossOptions(forward, LossOptions{}));
  return args;
}

void CheckBothForms(OpTester& test, const ForwardArgs& forward) {
  const BackwardArgs backward = CheckOnePass(test, forward);
  if (IsGiven(backward.lse)) test.Check(kBackward(backward));
}

void ExerciseLinearLoss(OpTester& test, Dtype dtype, const Shape& shape) {
  Random& random = test.random();
  const int64_t vocab = Count(shape) > 20000 ? 7 : random.OneOf({7, 16, 40, 129});
  CheckBothForms(test, DrawForward(test, dtype, shape, vocab, random.OneOf({kFlat, kPeaked})));
}

TEST_OPERATOR(LinearCrossEntropy, ExerciseLinearLoss, 256);

// dweight is of type T, since that is what limits the number of chunks.
void SweepWorkspace(Device& device, const Shape& shape, int64_t vocab, Dtype dtype) {
  const int64_t logit_bytes = Count(Leading(shape)) * vocab * SizeOf(dtype);
  for (const Conditions& conditions : ShrinkingWorkspaces(vocab + 16 * dtype, logit_bytes)) {
    OpTester test(device, conditions);
    ForwardArgs args =
        DrawForward(test, dtype, shape, vocab, conditions.seed % 3 == 0 ? kPeaked : kFlat);
    args.dweight = args.accumulate ? test.Normal(dtype, ShapeOf(args.weight), 0, 0.05)
                                   : test.Output(dtype, ShapeOf(args.weight));
    CheckBothForms(test, args);
  }
}

// The smallest shapes that reach every plan, for the sanitizers.
TEST_P(LinearCrossEntropy, TakesEachPlan) {
  SweepWorkspace(device(), {640, 8}, 16, kBF16);
  SweepWorkspace(device(), {10, 16}, 300, kBF16);
}

TEST_P(LinearCrossEntropy, TakesAnyWorkspaceWithALargeBatch) {
  for (const Dtype dtype : kFloatDtypes) SweepWorkspace(device(), {3, 1000, 16}, 24, dtype);
}

TEST_P(LinearCrossEntropy, TakesAnyWorkspaceWithALargeVocabulary) {
  for (const Dtype dtype : kFloatDtypes) SweepWorkspace(device(), {20, 16}, 3001, dtype);
}

TEST_P(LinearCrossEntropy, TakesAnyWorkspaceWithBothLarge) {
  for (const Dtype dtype : {kBF16, kF16}) SweepWorkspace(device(), {200, 8}, 1000, dtype);
}

TEST_P(LinearCrossEntropy, TakesTheLargeVocabularyOfQwen3) {
  for (const double share : {0.0, 1.0}) {
    OpTester test = MakeTester({.seed = share == 0, .workspace_share = share});
    CheckBothForms(test, DrawForward(test, kBF16, {5, 8}, 151936, kPeaked));
  }
}

TEST_P(LinearCrossEntropy, GivesAnySetOfGradients) {
  for (int wanted = 0; wanted < 8; ++wanted) {
    OpTester test = MakeTester({.workspace_share = 0});
    ForwardArgs args = DrawForward(test, kBF16, {150, 32}, 72, kPeaked);
    if ((wanted & 1) == 0) args.dx = kAbsent;
    if ((wanted & 2) == 0) args.dweight = kAbsent;
    if ((wanted & 4) == 0) args.dbias = kAbsent;
    CheckBothForms(test, args);
  }
}

TEST_P(LinearCrossEntropy, NeedsNoMoreWorkspaceForAFrozenHead) {
  const auto least_bytes = [this](bool frozen) {
    ForwardArgs args = kForward.Defaults();
    args.x = args.dx = DenseView(nullptr, kBF16, {16384, 4096});
    args.weight = DenseView(nullptr, kBF16, {151936, 4096});
    args.dweight = frozen ? kAbsent : args.weight;
    args.target = DenseView(nullptr, kI64, {16384});
    stepfuse_workspace_size size{};
    EXPECT_EQ(kForward.workspace(device().abi_backend(), &args, &size), STEPFUSE_OK);
    return size.least_bytes;
  };
  EXPECT_LE(least_bytes(true), least_bytes(false));
}

// Its logits equal its input.
Tensor IdentityHead(OpTester& test, Dtype dtype) {
  return test.Input(dtype, {8, 8}, {1, 0, 0, 0, 0, 0, 0, 0, 0});
}

ForwardArgs WithIdentityHead(OpTester& test, Dtype dtype, const Values& x, const Values& targets,
                             stepfuse_reduction reduction) {
  const int64_t tokens = targets.size();
  const LossOptions options = PlainLoss(test, {tokens}, targets, reduction);
  const Tensor weight = IdentityHead(test, dtype);
  return WithGradients(test, Forward(test, test.Input(dtype, {tokens, 8}, x), weight, options));
}

TEST_P(LinearCrossEntropy, TakesAnUpstreamGradientForEachToken) {
  for (const Dtype dtype : kFloatDtypes) {
    OpTester test = MakeTester();
    BackwardArgs args = CheckOnePass(
        test, WithIdentityHead(test, dtype, {0}, {-100, 1, 2}, STEPFUSE_REDUCTION_NONE));
    args.dtoken_loss = test.Input(kF32, {3}, {0, 1, 3});
    test.Check(kBackward(args));
    Values dx(8, 0);
    dx.insert(dx.end(), 8, 0.125);
    dx.insert(dx.end(), 8, 0.375);
    dx[8 + 1] = -0.875;
    dx[16 + 2] = -2.625;
    test.ExpectValues(args.dx, dx, 1e-5);
  }
}

TEST_P(LinearCrossEntropy, IsZeroWhenEveryTokenIsIgnored) {
  for (const auto reduction :
       {STEPFUSE_REDUCTION_MEAN, STEPFUSE_REDUCTION_SUM, STEPFUSE_REDUCTION_NONE}) {
    for (const int64_t max_kept_tokens : {-1, 0, 2}) {
      OpTester test = MakeTester();
      ForwardArgs args = WithIdentityHead(test, kBF16, {1, 2, 3}, {-100, -100, -100}, reduction);
      args.max_kept_tokens = max_kept_tokens;
      CheckBothForms(test, args);
      for (const Tensor& view : {args.loss, args.dx, args.dweight}) test.ExpectValues(view, {0});
    }
  }
}

TEST_P(LinearCrossEntropy, CountsTargetsOutsideTheVocabulary) {
  for (const int64_t max_kept_tokens : {-1, 4}) {
    OpTester test = MakeTester();
    ForwardArgs args = WithIdentityHead(test, kBF16, {1, 2, 3}, {8, 3, -1, -100, 0x1p32 + 1},
                                        STEPFUSE_REDUCTION_SUM);
    args.max_kept_tokens = max_kept_tokens;
    test.AllowNan();
    CheckBothForms(test, args);
    test.ExpectValues(args.invalid_count, {3});
  }
}

TEST_P(LinearCrossEntropy, CountsKeptTokensBeyondTheBound) {
  OpTester test = MakeTester();
  ForwardArgs args =
      WithIdentityHead(test, kF32, {1, 2, 3}, {0, -100, 1, 2, -100, 3}, STEPFUSE_REDUCTION_SUM);
  args.max_kept_tokens = 2;
  test.AllowNan();
  CheckBothForms(test, args);
  test.ExpectValues(args.invalid_count, {2});
}

// A head of zeros on inputs of 1 whose targets are all 0.
ForwardArgs WithZeroHead(OpTester& test, Dtype dtype, int64_t tokens, int64_t vocab,
                         stepfuse_reduction reduction) {
  const LossOptions options = PlainLoss(test, {tokens}, {0}, reduction);
  const Tensor weight = test.Input(dtype, {vocab, 8}, {0});
  return WithGradients(test, Forward(test, test.Input(dtype, {tokens, 8}, {1}), weight, options));
}

TEST_P(LinearCrossEntropy, DoesNotStallOnALargeSumOfSmallChunks) {
  OpTester test = MakeTester({.workspace_share = 0});
  const ForwardArgs args = WithZeroHead(test, kBF16, 65536, 8, STEPFUSE_REDUCTION_SUM);
  Values dweight(64, 8192);
  std::fill_n(dweight.begin(), 8, -57344);
  test.Check(kForward(args));
  test.ExpectValues(args.dweight, dweight);
  CheckBothForms(test, args);
  test.ExpectValues(args.dweight, dweight);
}

// The reference would take too long here, so the calls are held to the known result alone.
TEST_P(LinearCrossEntropy, AppliesALargeLossScaleBeforeFp16Underflows) {
  OpTester test = MakeTester();
  ForwardArgs forward = WithZeroHead(test, kF16, 16384, 4096, STEPFUSE_REDUCTION_MEAN);
  forward.dx = kAbsent;
  forward.dloss = test.Scalar(1024);
  ASSERT_EQ(test.Try(kForward(forward)), STEPFUSE_OK) << stepfuse_last_error();
  test.ExpectValues(Slice(forward.dweight, 0, 1, 4095), {0.25});

  BackwardArgs backward = WithHead(forward, WithLossOptions(forward, kBackward.Defaults()));
  backward.lse = forward.lse;
  backward.dweight = test.OutputLike(forward.weight);
  ASSERT_EQ(test.Try(kBackward(backward)), STEPFUSE_OK) << stepfuse_last_error();
  test.ExpectValues(Slice(backward.dweight, 0, 1, 4095), {0.25});
}

TEST_P(LinearCrossEntropy, ReplaysAGraphWithOtherTargetsAndAnotherUpstream) {
  for (const int64_t max_kept_tokens : {-1, 64}) {
    OpTester test = MakeTester({.execution = Execution::kGraph});
    const auto targets = [&](int64_t kept) {
      Values values(100, -100);
      for (int64_t i = 0; i < kept; ++i) values[i * 37 % 100] = i % 40;
      return values;
    };
    const Tensor x = test.Normal(kBF16, {100, 32});
    const Tensor weight = test.Normal(kBF16, {40, 32}, 0, 0.2);
    LossOptions options = PlainLoss(test, {100}, targets(64), STEPFUSE_REDUCTION_MEAN);
    options.dloss = test.Scalar(1);
    ForwardArgs args = WithGradients(test, Forward(test, x, weight, options));
    args.max_kept_tokens = max_kept_tokens;
    test.Check(kForward(args));
    for (const int64_t kept : {3, 0}) {
      test.Rewind();
      test.Write(args.target, targets(kept));
      test.Write(args.dloss.tensor, {kept + 2.0});
      test.CheckReplay();
    }
  }
}

TEST_P(LinearCrossEntropy, RefusesBadArguments) {
  OpTester test = MakeTester();
  const ForwardArgs args = WithIdentityHead(test, kBF16, {1}, {0, 1, 2}, STEPFUSE_REDUCTION_MEAN);
  EXPECT_INVALID(test, kForward, args, weight, kAbsent);
  EXPECT_INVALID(test, kForward, args, weight, WithDtype(args.weight, kF16));
  EXPECT_INVALID(test, kForward, args, dbias, test.Output(kF32, {8}));
  EXPECT_INVALID(test, kForward, args, dx, args.x);
  EXPECT_INVALID(test, kForward, args, dweight, args.weight);
  EXPECT_INVALID(test, kForward, args, max_kept_tokens, -2);
  EXPECT_INVALID(test, kForward, args, reduction, STEPFUSE_REDUCTION_BATCHMEAN);
  EXPECT_UNSUPPORTED(test, kForward, args, x, FirstRowRepeated(args.x));
  EXPECT_UNSUPPORTED(test, kForward, args, weight, Transposed(args.weight));
}

}  // namespace
}  // namespace stepfuse::test
