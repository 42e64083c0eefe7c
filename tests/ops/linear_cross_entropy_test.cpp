#include "ops/linear_loss_reference.h"
#include "ops/loss_reference.h"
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

ForwardArgs Forward(Rig& rig, const Tensor& x, const Tensor& weight, const LossOptions& options) {
  const LossOutputs outputs = DrawLossOutputs(rig, options, rig.Gives(0.8));
  ForwardArgs args = WithLossOutputs(outputs, WithLossOptions(options, kForward.Defaults()));
  args.x = x;
  args.weight = weight;
  return args;
}

// Asks for dx, and for dweight in the weight's dtype.
ForwardArgs WithGradients(Rig& rig, ForwardArgs args) {
  args.dx = rig.OutputLike(args.x);
  args.dweight = rig.OutputLike(args.weight);
  return args;
}

ForwardArgs DrawForward(Rig& rig, Dtype dtype, const Shape& shape, int64_t vocab,
                        double logit_deviation) {
  Random& random = rig.random();
  const int64_t hidden = shape.back();
  const Tensor x = rig.Bell(dtype, shape, 0.3, 1);
  const Tensor weight = rig.Bell(random.ParameterDtype(dtype), {vocab, hidden}, 0,
                                 logit_deviation / std::sqrt(hidden));
  ForwardArgs args = Forward(rig, x, weight, DrawLossOptions(rig, dtype, Leading(shape), vocab));
  args.accumulate = random.Chance();
  if (rig.Gives()) args.dx = rig.OutputLike(x);
  if (rig.Gives()) args.dweight = rig.ParameterGradient(dtype, {vocab, hidden}, args.accumulate);
  if (rig.Gives(0.5)) {
    args.bias = rig.Bell(random.ParameterDtype(dtype), {vocab}, 0, logit_deviation / 3);
    if (rig.Gives()) args.dbias = rig.ParameterGradient(dtype, {vocab}, args.accumulate);
  }
  if (random.Chance()) {
    const Values targets = rig.After(args.target);
    const int64_t ignored = std::count(targets.begin(), targets.end(), args.ignore_index);
    args.max_kept_tokens = targets.size() - ignored + random.OneOf({0, 0, 3, 1000});
  }
  return args;
}

// Checks the one-pass form, and returns the backward call for the same gradients. They are put back
// as they were before it.
BackwardArgs CheckOnePass(Rig& rig, const ForwardArgs& forward) {
  rig.Check(kForward(forward));
  for (const Tensor& gradient : {forward.dx, forward.dweight, forward.dbias}) {
    rig.Write(gradient, rig.Before(gradient));
  }
  BackwardArgs args = WithHead(forward, WithLossOptions(forward, kBackward.Defaults()));
  args.lse = forward.lse;
  args.dtoken_loss = DrawTokenGradient(rig, WithLossOptions(forward, LossOptions{}));
  return args;
}

void CheckBothForms(Rig& rig, const ForwardArgs& forward) {
  const BackwardArgs backward = CheckOnePass(rig, forward);
  if (IsGiven(backward.lse)) rig.Check(kBackward(backward));
}

void ExerciseLinearLoss(Rig& rig, Dtype dtype, const Shape& shape) {
  Random& random = rig.random();
  const int64_t vocab = Count(shape) > 20000 ? 7 : random.OneOf({7, 16, 40, 129});
  CheckBothForms(rig, DrawForward(rig, dtype, shape, vocab, random.OneOf({kFlat, kPeaked})));
}

TEST_OPERATOR(LinearCrossEntropy, ExerciseLinearLoss, 256);

// dweight is of type T, since that is what limits the number of chunks.
void SweepWorkspace(Device& device, const Shape& shape, int64_t vocab, Dtype dtype) {
  const int64_t logit_bytes = Count(Leading(shape)) * vocab * SizeOf(dtype);
  for (const Conditions& conditions : ShrinkingWorkspaces(vocab + 16 * dtype, logit_bytes)) {
    Rig rig(device, conditions);
    ForwardArgs args =
        DrawForward(rig, dtype, shape, vocab, conditions.seed % 3 == 0 ? kPeaked : kFlat);
    args.dweight = args.accumulate ? rig.Bell(dtype, ShapeOf(args.weight), 0, 0.05)
                                   : rig.Output(dtype, ShapeOf(args.weight));
    CheckBothForms(rig, args);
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
    Rig rig = MakeRig({.seed = share == 0, .workspace_share = share});
    CheckBothForms(rig, DrawForward(rig, kBF16, {5, 8}, 151936, kPeaked));
  }
}

TEST_P(LinearCrossEntropy, GivesAnySetOfGradients) {
  for (int wanted = 0; wanted < 8; ++wanted) {
    Rig rig = MakeRig({.workspace_share = 0});
    ForwardArgs args = DrawForward(rig, kBF16, {150, 32}, 72, kPeaked);
    if ((wanted & 1) == 0) args.dx = kAbsent;
    if ((wanted & 2) == 0) args.dweight = kAbsent;
    if ((wanted & 4) == 0) args.dbias = kAbsent;
    CheckBothForms(rig, args);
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
Tensor IdentityHead(Rig& rig, Dtype dtype) {
  return rig.Input(dtype, {8, 8}, {1, 0, 0, 0, 0, 0, 0, 0, 0});
}

ForwardArgs WithIdentityHead(Rig& rig, Dtype dtype, const Values& x, const Values& targets,
                             stepfuse_reduction reduction) {
  const int64_t tokens = targets.size();
  const LossOptions options = PlainLoss(rig, {tokens}, targets, reduction);
  const Tensor weight = IdentityHead(rig, dtype);
  return WithGradients(rig, Forward(rig, rig.Input(dtype, {tokens, 8}, x), weight, options));
}

TEST_P(LinearCrossEntropy, TakesAnUpstreamGradientForEachToken) {
  for (const Dtype dtype : kFloatDtypes) {
    Rig rig = MakeRig();
    BackwardArgs args =
        CheckOnePass(rig, WithIdentityHead(rig, dtype, {0}, {-100, 1, 2}, STEPFUSE_REDUCTION_NONE));
    args.dtoken_loss = rig.Input(kF32, {3}, {0, 1, 3});
    rig.Check(kBackward(args));
    Values dx(8, 0);
    dx.insert(dx.end(), 8, 0.125);
    dx.insert(dx.end(), 8, 0.375);
    dx[8 + 1] = -0.875;
    dx[16 + 2] = -2.625;
    rig.ExpectValues(args.dx, dx, 1e-5);
  }
}

TEST_P(LinearCrossEntropy, IsZeroWhenEveryTokenIsIgnored) {
  for (const auto reduction :
       {STEPFUSE_REDUCTION_MEAN, STEPFUSE_REDUCTION_SUM, STEPFUSE_REDUCTION_NONE}) {
    for (const int64_t max_kept_tokens : {-1, 0, 2}) {
      Rig rig = MakeRig();
      ForwardArgs args = WithIdentityHead(rig, kBF16, {1, 2, 3}, {-100, -100, -100}, reduction);
      args.max_kept_tokens = max_kept_tokens;
      CheckBothForms(rig, args);
      for (const Tensor& view : {args.loss, args.dx, args.dweight}) rig.ExpectValues(view, {0});
    }
  }
}

TEST_P(LinearCrossEntropy, CountsTargetsOutsideTheVocabulary) {
  for (const int64_t max_kept_tokens : {-1, 4}) {
    Rig rig = MakeRig();
    ForwardArgs args = WithIdentityHead(rig, kBF16, {1, 2, 3}, {8, 3, -1, -100, 0x1p32 + 1},
                                        STEPFUSE_REDUCTION_SUM);
    args.max_kept_tokens = max_kept_tokens;
    rig.AllowNan();
    CheckBothForms(rig, args);
    rig.ExpectValues(args.invalid_count, {3});
  }
}

TEST_P(LinearCrossEntropy, CountsKeptTokensBeyondTheBound) {
  Rig rig = MakeRig();
  ForwardArgs args =
      WithIdentityHead(rig, kF32, {1, 2, 3}, {0, -100, 1, 2, -100, 3}, STEPFUSE_REDUCTION_SUM);
  args.max_kept_tokens = 2;
  rig.AllowNan();
  CheckBothForms(rig, args);
  rig.ExpectValues(args.invalid_count, {2});
}

// A head of zeros on inputs of 1 whose targets are all 0.
ForwardArgs WithZeroHead(Rig& rig, Dtype dtype, int64_t tokens, int64_t vocab,
                         stepfuse_reduction reduction) {
  const LossOptions options = PlainLoss(rig, {tokens}, {0}, reduction);
  const Tensor weight = rig.Input(dtype, {vocab, 8}, {0});
  return WithGradients(rig, Forward(rig, rig.Input(dtype, {tokens, 8}, {1}), weight, options));
}

TEST_P(LinearCrossEntropy, DoesNotStallOnALargeSumOfSmallChunks) {
  Rig rig = MakeRig({.workspace_share = 0});
  const ForwardArgs args = WithZeroHead(rig, kBF16, 65536, 8, STEPFUSE_REDUCTION_SUM);
  Values dweight(64, 8192);
  std::fill_n(dweight.begin(), 8, -57344);
  rig.Check(kForward(args));
  rig.ExpectValues(args.dweight, dweight);
  CheckBothForms(rig, args);
  rig.ExpectValues(args.dweight, dweight);
}

// The reference would take too long here, so the calls are held to the known result alone.
TEST_P(LinearCrossEntropy, AppliesALargeLossScaleBeforeFp16Underflows) {
  Rig rig = MakeRig();
  ForwardArgs forward = WithZeroHead(rig, kF16, 16384, 4096, STEPFUSE_REDUCTION_MEAN);
  forward.dx = kAbsent;
  forward.dloss = rig.Scalar(1024);
  ASSERT_EQ(rig.Try(kForward(forward)), STEPFUSE_OK) << stepfuse_last_error();
  rig.ExpectValues(Slice(forward.dweight, 0, 1, 4095), {0.25});

  BackwardArgs backward = WithHead(forward, WithLossOptions(forward, kBackward.Defaults()));
  backward.lse = forward.lse;
  backward.dweight = rig.OutputLike(forward.weight);
  ASSERT_EQ(rig.Try(kBackward(backward)), STEPFUSE_OK) << stepfuse_last_error();
  rig.ExpectValues(Slice(backward.dweight, 0, 1, 4095), {0.25});
}

TEST_P(LinearCrossEntropy, ReplaysAGraphWithOtherTargetsAndAnotherUpstream) {
  for (const int64_t max_kept_tokens : {-1, 64}) {
    Rig rig = MakeRig({.execution = Execution::kGraph});
    const auto targets = [&](int64_t kept) {
      Values values(100, -100);
      for (int64_t i = 0; i < kept; ++i) values[i * 37 % 100] = i % 40;
      return values;
    };
    const Tensor x = rig.Bell(kBF16, {100, 32});
    const Tensor weight = rig.Bell(kBF16, {40, 32}, 0, 0.2);
    LossOptions options = PlainLoss(rig, {100}, targets(64), STEPFUSE_REDUCTION_MEAN);
    options.dloss = rig.Scalar(1);
    ForwardArgs args = WithGradients(rig, Forward(rig, x, weight, options));
    args.max_kept_tokens = max_kept_tokens;
    rig.Check(kForward(args));
    for (const int64_t kept : {3, 0}) {
      rig.Rewind();
      rig.Write(args.target, targets(kept));
      rig.Write(args.dloss.tensor, {kept + 2.0});
      rig.CheckReplay();
    }
  }
}

TEST_P(LinearCrossEntropy, RefusesBadArguments) {
  Rig rig = MakeRig();
  const ForwardArgs args = WithIdentityHead(rig, kBF16, {1}, {0, 1, 2}, STEPFUSE_REDUCTION_MEAN);
  EXPECT_INVALID(rig, kForward, args, weight, kAbsent);
  EXPECT_INVALID(rig, kForward, args, weight, WithDtype(args.weight, kF16));
  EXPECT_INVALID(rig, kForward, args, dbias, rig.Output(kF32, {8}));
  EXPECT_INVALID(rig, kForward, args, dx, args.x);
  EXPECT_INVALID(rig, kForward, args, dweight, args.weight);
  EXPECT_INVALID(rig, kForward, args, max_kept_tokens, -2);
  EXPECT_INVALID(rig, kForward, args, reduction, STEPFUSE_REDUCTION_BATCHMEAN);
  EXPECT_UNSUPPORTED(rig, kForward, args, x, FirstRowRepeated(args.x));
  EXPECT_UNSUPPORTED(rig, kForward, args, weight, Transposed(args.weight));
}

}  // namespace
}  // namespace stepfuse::test
