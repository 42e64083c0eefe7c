#include "ops/loss/linear_head_reference.h"
#include "ops/loss/linear_loss_suite.h"
#include "ops/loss/loss_reference.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_linear_cross_entropy_forward_args;
using BackwardArgs = stepfuse_linear_cross_entropy_backward_args;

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

void VerifyForward(OpTester& test, const ForwardArgs& args) { Verify(test, args, {}); }
void VerifyBackward(OpTester& test, const BackwardArgs& args);

const auto kForward = OPERATOR(linear_cross_entropy_forward, VerifyForward, INPUT(x), INPUT(weight),
                               INPUT(bias), LOSS_OPTION_FIELDS, OPTION(max_kept_tokens, -1),
                               LOSS_OUTPUT_FIELDS, OPTION(dloss, 1), OUTPUT(dx), OUTPUT(dweight),
                               OUTPUT(dbias), OPTION(accumulate, 0), OPTION(int8_dweight, 0));

const auto kBackward =
    OPERATOR(linear_cross_entropy_backward, VerifyBackward, INPUT(x), INPUT(weight), INPUT(bias),
             LOSS_OPTION_FIELDS, OPTION(max_kept_tokens, -1), INPUT(lse), OPTION(dloss, 1),
             INPUT(dtoken_loss), OUTPUT(dx), OUTPUT(dweight), OUTPUT(dbias), OPTION(accumulate, 0));

// The backward pass is a forward one that is asked for gradients alone.
void VerifyBackward(OpTester& test, const BackwardArgs& args) {
  ForwardArgs forward = kForward.From(kBackward(args));
  forward.lse = kAbsent;
  Verify(test, forward, {.dtoken_loss = args.dtoken_loss});
}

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
  const auto [x, weight] = DrawModel(test, dtype, shape, vocab, logit_deviation);
  ForwardArgs args = Forward(test, x, weight, DrawLossOptions(test, dtype, Leading(shape), vocab));
  args.accumulate = random.Chance();
  if (test.Gives()) args.dx = test.OutputLike(x);
  if (test.Gives()) args.dweight = test.ParameterGradient(dtype, {vocab, hidden}, args.accumulate);
  if (test.Gives(0.5)) {
    args.bias = test.Normal(random.ParameterDtype(dtype), {vocab}, 0, logit_deviation / 3);
    if (test.Gives()) args.dbias = test.ParameterGradient(dtype, {vocab}, args.accumulate);
  }
  if (random.Chance()) args.max_kept_tokens = DrawKeptBound(test, args.target, args.ignore_index);
  return args;
}

// Checks the one-pass form, and returns the backward call for the same gradients. They are put back
// as they were before it.
BackwardArgs CheckOnePass(OpTester& test, const ForwardArgs& forward) {
  test.Check(kForward(forward));
  for (const Tensor& gradient : {forward.dx, forward.dweight, forward.dbias}) {
    test.Write(gradient, test.Before(gradient));
  }
  BackwardArgs args = kBackward.From(kForward(forward));
  args.dtoken_loss = DrawTokenGradient(test, WithLossOptions(forward, LossOptions{}));
  return args;
}

void CheckBothForms(OpTester& test, const ForwardArgs& forward) {
  test.Check(kBackward(CheckOnePass(test, forward)));
}

constexpr LinearLossSuite<ForwardArgs> kSuite{DrawForward, CheckBothForms, kPeaked, 1};

void ExerciseLinearLoss(OpTester& test, Dtype dtype, const Shape& shape) {
  kSuite.Exercise(test, dtype, shape);
}

TEST_OPERATOR(LinearCrossEntropy, ExerciseLinearLoss, 256);

// The smallest shapes that reach every plan, for the sanitizers.
TEST_P(LinearCrossEntropy, TakesEachPlan) {
  kSuite.SweepWorkspace(device(), {640, 8}, 16, kBF16);
  kSuite.SweepWorkspace(device(), {10, 16}, 300, kBF16);
}

TEST_P(LinearCrossEntropy, TakesAnyWorkspaceWithALargeBatch) {
  for (const Dtype dtype : kFloatDtypes) kSuite.SweepWorkspace(device(), {3, 1000, 16}, 24, dtype);
}

TEST_P(LinearCrossEntropy, TakesAnyWorkspaceWithALargeVocabulary) {
  for (const Dtype dtype : kFloatDtypes) kSuite.SweepWorkspace(device(), {20, 16}, 3001, dtype);
}

TEST_P(LinearCrossEntropy, TakesAnyWorkspaceWithBothLarge) {
  for (const Dtype dtype : {kBF16, kF16}) kSuite.SweepWorkspace(device(), {200, 8}, 1000, dtype);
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

// Each row has a scale of its own, so that of a token which is never a target is as accurate.
TEST_P(LinearCrossEntropy, MakesEveryRowOfTheWeightGradientInInt8ByAnyPlan) {
  constexpr int64_t kHidden = 64;
  for (const auto& [tokens, vocab] : {std::pair(512, 1056), std::pair(2304, 50)}) {
    for (const double share : {0.0, 0.001, 0.01, 1.0}) {
      OpTester test = MakeTester({.workspace_share = share});
      const auto [x, weight] =
          DrawModel(test, kBF16, {tokens, kHidden}, vocab, /*logit_deviation=*/1);
      Values targets(tokens);
      for (int i = 0; i < tokens; ++i) targets[i] = i % 7 == 0 ? -100 : i % (vocab / 2);
      ForwardArgs args = WithGradients(
          test,
          Forward(test, x, weight, PlainLoss(test, {tokens}, targets, STEPFUSE_REDUCTION_MEAN)));
      args.int8_dweight = 1;
      ASSERT_EQ(test.Try(kForward(args)), STEPFUSE_OK) << stepfuse_last_error();

      const HeadReference head(test, x, weight);
      const LinearReference want = Reference(test, args, {}, head, false);
      test.ExpectClose(args.dx, want.dx, Reference(test, args, {}, head, true).dx);
      const Values got = test.After(args.dweight);
      for (int row = 0; row < vocab; ++row) {
        double error = 0, norm = 0;
        for (int64_t i = row * kHidden; i < (row + 1) * kHidden; ++i) {
          error += std::pow(got[i] - want.dweight[i].value, 2);
          norm += std::pow(want.dweight[i].value, 2);
        }
        ASSERT_LT(std::sqrt(error / norm), 0.03) << "row " << row << " at share " << share;
      }
    }
  }
}

ForwardArgs WithIdentityHead(OpTester& test, Dtype dtype, const Values& logits,
                             const Values& targets, stepfuse_reduction reduction) {
  const int64_t tokens = targets.size();
  const LossOptions options = PlainLoss(test, {tokens}, targets, reduction);
  const auto [x, weight] = WithLogits(test, dtype, tokens, logits);
  return WithGradients(test, Forward(test, x, weight, options));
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

// As where a mask has filled a whole row, whose lse then has no digits left for the sum.
TEST_P(LinearCrossEntropy, TakesRowsFarFromZeroInEachPlan) {
  constexpr int kVocab = 512;
  for (const double share : {0.0, 1.0}) {
    OpTester test = MakeTester({.workspace_share = share});
    BackwardArgs args = kBackward.Defaults();
    args.x = test.Input(kF32, {64, 8}, {1});
    args.weight = test.Input(kF32, {kVocab, 8}, {0});
    args.bias = test.Input(kF32, {kVocab}, {-1e9});
    args.target = test.Input(kI64, {64}, {0});
    args.dbias = test.OutputLike(args.bias);
    test.Check(kBackward(args));
    Values dbias(kVocab, 1.0 / kVocab);
    dbias[0] -= 1;
    test.ExpectValues(args.dbias, dbias, 1e-6);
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

  BackwardArgs backward = kBackward.From(kForward(forward));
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
