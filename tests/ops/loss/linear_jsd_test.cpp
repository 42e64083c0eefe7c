#include "ops/loss/divergence_reference.h"
#include "ops/loss/linear_jsd_reference.h"
#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_linear_jsd_forward_args;
using BackwardArgs = stepfuse_linear_jsd_backward_args;

constexpr stepfuse_reduction kSum = STEPFUSE_REDUCTION_SUM;
constexpr stepfuse_reduction kNone = STEPFUSE_REDUCTION_NONE;
constexpr stepfuse_reduction kBatchMean = STEPFUSE_REDUCTION_BATCHMEAN;

const auto kForward =
    OPERATOR(linear_jsd_forward, VerifyLinearJsdForward, INPUT(x), INPUT(weight), INPUT(teacher_x),
             INPUT(teacher_weight), INPUT(row_mask), OPTION(beta, 0.5), OPTION(temperature, 1),
             OPTION(reduction, kBatchMean), OUTPUT(loss), OUTPUT(token_loss), OPTION(dloss, 1),
             OUTPUT(dx), OUTPUT(dweight), OPTION(accumulate, 0));

const auto kBackward =
    OPERATOR(linear_jsd_backward, VerifyLinearJsdBackward, INPUT(x), INPUT(weight),
             INPUT(teacher_x), INPUT(teacher_weight), INPUT(row_mask), OPTION(beta, 0.5),
             OPTION(temperature, 1), OPTION(reduction, kBatchMean), OPTION(dloss, 1),
             INPUT(dtoken_loss), OUTPUT(dx), OUTPUT(dweight), OPTION(accumulate, 0));

// Flat logits show errors of accumulation that peaked ones hide.
constexpr double kFlat = 0.05;
constexpr double kPeaked = 2;

struct Model {
  Tensor x;
  Tensor weight;
};

Shape TokensOf(const Tensor& x) { return Leading(ShapeOf(x)); }

// With every output, and dweight in the weight's dtype.
ForwardArgs Forward(OpTester& test, const Model& student, const Model& teacher, double beta,
                    stepfuse_reduction reduction) {
  ForwardArgs args = kForward.Defaults();
  args.x = student.x;
  args.weight = student.weight;
  args.teacher_x = teacher.x;
  args.teacher_weight = teacher.weight;
  args.beta = beta;
  args.reduction = reduction;
  if (reduction != kNone) args.loss = test.Output(kF32, {});
  args.token_loss = test.Output(kF32, TokensOf(args.x), Layout::kSpaced);
  args.dx = test.OutputLike(args.x);
  args.dweight = test.OutputLike(args.weight);
  return args;
}

ForwardArgs DrawForward(OpTester& test, Dtype dtype, const Shape& shape, int64_t vocab,
                        double logit_deviation) {
  Random& random = test.random();
  const auto draw_model = [&](int64_t hidden) {
    return Model{test.Normal(dtype, WithWidth(shape, hidden), 0.3, 1),
                 test.Normal(random.ParameterDtype(dtype), {vocab, hidden}, 0,
                             logit_deviation / std::sqrt(hidden))};
  };
  const Model student = draw_model(shape.back());
  const Model teacher = draw_model(random.OneOf<int64_t>({shape.back(), 5, 16}));
  const double beta = random.OneOf({0.0, 1.0, 0.5, 0.1});
  ForwardArgs args = Forward(test, student, teacher, beta, random.OneOf({kBatchMean, kSum, kNone}));
  args.row_mask = DrawRowMask(test, Leading(shape));
  args.temperature = random.OneOf({1.0, 0.7, 2.0});
  args.dloss = test.Scalar(random.OneOf({1.0, -0.3, 8.0}));
  args.accumulate = random.Chance();
  args.dweight = test.ParameterGradient(dtype, ShapeOf(args.weight), args.accumulate);
  for (Tensor* output : {&args.loss, &args.token_loss, &args.dx, &args.dweight}) {
    if (!test.Gives()) *output = kAbsent;
  }
  return args;
}

// Checks the one-pass form, and then the backward call for the same gradients.
void CheckBothForms(OpTester& test, const ForwardArgs& forward) {
  test.Check(kForward(forward));
  for (const Tensor& gradient : {forward.dx, forward.dweight})
    test.Write(gradient, test.Before(gradient));
  BackwardArgs args = WithDistillation(forward, kBackward.Defaults());
  if (args.reduction == kNone && test.Gives()) {
    args.dtoken_loss =
        test.Normal(test.random().FloatDtype(), TokensOf(args.x), 0.5, 1, Layout::kSpaced);
  }
  test.Check(kBackward(args));
}

void ExerciseLinearJsd(OpTester& test, Dtype dtype, const Shape& shape) {
  Random& random = test.random();
  const int64_t vocab = Count(shape) > 20000 ? 7 : random.OneOf({7, 16, 40, 129});
  CheckBothForms(test, DrawForward(test, dtype, shape, vocab, random.OneOf({kFlat, kPeaked})));
}

// The width of the row kernel's rows is the vocabulary, so it has its own tests, on every back end.
DECLARE_FIXTURE(LinearJsd, true);
INSTANTIATE_ON(LinearJsd, Contract, ContractParams(false, ExerciseLinearJsd, 256));

// dweight is of type T, since that is what limits the number of chunks.
void SweepWorkspace(Device& device, const Shape& shape, int64_t vocab, Dtype dtype) {
  const int64_t logit_bytes = 2 * Count(Leading(shape)) * vocab * SizeOf(dtype);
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
TEST_P(LinearJsd, TakesEachPlan) {
  SweepWorkspace(device(), {1280, 8}, 16, kBF16);
  SweepWorkspace(device(), {10, 16}, 900, kBF16);
}

TEST_P(LinearJsd, TakesAnyWorkspaceWithALargeBatch) {
  for (const Dtype dtype : kFloatDtypes) SweepWorkspace(device(), {3, 500, 16}, 24, dtype);
}

TEST_P(LinearJsd, TakesAnyWorkspaceWithALargeVocabulary) {
  for (const Dtype dtype : kFloatDtypes) SweepWorkspace(device(), {12, 16}, 3001, dtype);
}

// Part of a warp, a warp, a block and a cluster, aligned and not.
TEST_P(LinearJsd, TakesAVocabularyOnEachPath) {
  for (const int64_t vocab : {1, 64, 67, 2048, 2047, 4104, 4105, 20000, 20001}) {
    OpTester test = MakeTester({.seed = static_cast<uint64_t>(vocab)});
    CheckBothForms(test, DrawForward(test, kBF16, {5, 8}, vocab, kPeaked));
  }
}

// Qwen3's, cut into thousands of pieces and whole, and one that no cluster holds.
TEST_P(LinearJsd, TakesLargeVocabularies) {
  for (const double share : {0.0, 1.0}) {
    for (const Dtype dtype : {kBF16, kF32}) {
      OpTester test = MakeTester({.seed = share == 0, .workspace_share = share});
      CheckBothForms(test,
                     DrawForward(test, dtype, {2, 4}, 151936, dtype == kF32 ? kFlat : kPeaked));
    }
  }
  if (!OnGpu()) return;
  for (const int64_t vocab : {1 << 20, (1 << 20) + 1}) {
    OpTester test = MakeTester();
    CheckBothForms(test, DrawForward(test, kBF16, {2, 2}, vocab, kPeaked));
  }
}

TEST_P(LinearJsd, GivesAnySetOfGradients) {
  for (int wanted = 0; wanted < 4; ++wanted) {
    for (const double share : {0.0, 1.0}) {
      OpTester test = MakeTester({.workspace_share = share});
      ForwardArgs args = DrawForward(test, kBF16, {40, 8}, 400, kPeaked);
      if ((wanted & 1) == 0) args.dx = kAbsent;
      if ((wanted & 2) == 0) args.dweight = kAbsent;
      CheckBothForms(test, args);
    }
  }
}

TEST_P(LinearJsd, NeedsLittleWorkspaceAtTheSizesOfQwen3) {
  const auto size_for = [](int64_t tokens, bool frozen) {
    ForwardArgs args = kForward.Defaults();
    args.x = args.teacher_x = args.dx = DenseView(nullptr, kBF16, {tokens, 4096});
    args.weight = args.teacher_weight = DenseView(nullptr, kBF16, {151936, 4096});
    args.dweight = frozen ? kAbsent : args.weight;
    stepfuse_workspace_size size{};
    EXPECT_EQ(kForward.workspace(STEPFUSE_BACKEND_CUDA, &args, &size), STEPFUSE_OK);
    return size;
  };
  for (const int64_t tokens : {4096, 8192, 16384}) {
    EXPECT_LE(size_for(tokens, false).preferred_bytes, uint64_t{3} << 29);
    EXPECT_LE(size_for(tokens, false).least_bytes, uint64_t{300} << 20);
    EXPECT_LE(size_for(tokens, true).least_bytes, size_for(tokens, false).least_bytes);
  }
}

// Its logits are its input, which repeats `logits`.
Model WithLogits(OpTester& test, Dtype dtype, int64_t tokens, const Values& logits) {
  return {test.Input(dtype, {tokens, 8}, logits),
          test.Input(dtype, {8, 8}, {1, 0, 0, 0, 0, 0, 0, 0, 0})};
}

// Every token's logit is 0 for the first class and `others` for the rest.
Model WithFixedLogits(OpTester& test, Dtype dtype, int64_t tokens, int64_t vocab, double others) {
  Values weight(vocab * 8, others / 8);
  std::fill_n(weight.begin(), 8, 0);
  return {test.Input(dtype, {tokens, 8}, {1}), test.Input(dtype, {vocab, 8}, weight)};
}

// A uniform student, and a teacher who is sure of the first class: at beta 0, cross-entropy.
ForwardArgs WithSureTeacher(OpTester& test, Dtype dtype, int64_t tokens, int64_t vocab,
                            stepfuse_reduction reduction) {
  const Model student = WithFixedLogits(test, dtype, tokens, vocab, 0);
  return Forward(test, student, WithFixedLogits(test, dtype, tokens, vocab, -32768), 0, reduction);
}

TEST_P(LinearJsd, TakesAnUpstreamGradientForEachToken) {
  for (const Dtype dtype : kFloatDtypes) {
    OpTester test = MakeTester();
    const Model student = WithLogits(test, dtype, 3, {0});
    ForwardArgs forward =
        Forward(test, student, WithFixedLogits(test, dtype, 3, 8, -1024), 0, kNone);
    forward.row_mask = test.Input(kU8, {3}, {0, 1, 1});
    forward.temperature = 2;
    test.Check(kForward(forward));
    test.ExpectValues(forward.token_loss, {0, std::log(8), std::log(8)}, 1e-5);

    BackwardArgs args = WithDistillation(forward, kBackward.Defaults());
    args.dtoken_loss = test.Input(kF32, {3}, {5, 2, 6});
    test.Check(kBackward(args));
    Values dx(8, 0);
    dx.insert(dx.end(), 8, 0.125);
    dx.insert(dx.end(), 8, 0.375);
    dx[8] = -0.875;
    dx[16] = -2.625;
    test.ExpectValues(args.dx, dx, 1e-5);
  }
}

TEST_P(LinearJsd, IsZeroWhenEveryTokenIsDropped) {
  for (const stepfuse_reduction reduction : {kBatchMean, kSum, kNone}) {
    OpTester test = MakeTester();
    ForwardArgs args = WithSureTeacher(test, kBF16, 3, 8, reduction);
    test.Write(args.teacher_x, {kNan});
    args.row_mask = test.Input(kU8, {3}, {0});
    CheckBothForms(test, args);
    for (const Tensor& view : {args.loss, args.token_loss, args.dx, args.dweight})
      test.ExpectValues(view, {0});
  }
}

// Most probabilities, and their mixture, underflow or are exactly 0, in whole rows and in cut ones.
TEST_P(LinearJsd, TakesLogitsOfMinusInfinityAndFarApart) {
  for (const double beta : {0.0, 0.5, 1.0}) {
    for (const double others : {-1024.0, -kInfinity}) {
      for (const double share : {0.0, 1.0}) {
        OpTester test = MakeTester({.workspace_share = share});
        const Model student = WithFixedLogits(test, kBF16, 2, 1000, others);
        ForwardArgs args =
            Forward(test, student, WithFixedLogits(test, kBF16, 2, 1000, others), beta, kSum);
        args.dx = kAbsent;  // its product would meet the infinite weights
        CheckBothForms(test, args);
        for (const Tensor& view : {args.loss, args.dweight}) test.ExpectValues(view, {0}, 1e-6);
      }
    }
  }
}

TEST_P(LinearJsd, TakesATinyTemperature) {
  OpTester test = MakeTester();
  const Model student = WithLogits(test, kF32, 1, {7, 1, 2, 3, 4, 5, 6, 0});
  ForwardArgs args =
      Forward(test, student, WithLogits(test, kF32, 1, {0, 1, 2, 3, 4, 5, 6, 7}), 0.5, kSum);
  args.temperature = 3e-12;
  test.Check(kForward(args));
  test.ExpectValues(args.loss, {std::log(2)}, 1e-6);
}

TEST_P(LinearJsd, DoesNotRoundProbabilitiesBeforeSubtracting) {
  OpTester test = MakeTester();
  const Model student = WithLogits(test, kBF16, 1, {8, 0, -99, -99, -99, -99, -99, -99});
  const ForwardArgs args =
      Forward(test, student, WithFixedLogits(test, kBF16, 1, 8, -1024), 0, kSum);
  test.Check(kForward(args));
  test.ExpectValues(Slice(args.dx, 1, 0, 2), {-3.3535e-4, 3.3535e-4}, 3e-6);
}

TEST_P(LinearJsd, DoesNotStallOnALargeSumOfSmallChunks) {
  OpTester test = MakeTester({.workspace_share = 0});
  const ForwardArgs args = WithSureTeacher(test, kBF16, 65536, 8, kSum);
  Values dweight(64, 8192);
  std::fill_n(dweight.begin(), 8, -57344);
  test.Check(kForward(args));
  test.ExpectValues(args.dweight, dweight);
}

// Unscaled, each logit's gradient is 2^-26, which fp16 rounds to 0.
TEST_P(LinearJsd, AppliesALargeLossScaleBeforeFp16Underflows) {
  OpTester test = MakeTester();
  ForwardArgs args = WithSureTeacher(test, kF16, 1024, 1024, kBatchMean);
  args.temperature = 64;
  args.dloss = test.Scalar(1024);
  CheckBothForms(test, args);
  test.ExpectValues(Slice(args.dweight, 0, 1, 1023), {0x1p-6});
}

TEST_P(LinearJsd, ReplaysAGraphWithAnotherMaskAndAnotherUpstream) {
  OpTester test = MakeTester({.execution = Execution::kGraph});
  ForwardArgs args = DrawForward(test, kBF16, {100, 32}, 40, kPeaked);
  args.reduction = kBatchMean;
  args.loss = test.Output(kF32, {});
  test.Check(kForward(args));
  for (const Values& mask : {Values{0, 0, 1}, {0}, {1}}) {
    test.Rewind();
    test.Write(args.row_mask, mask);
    test.Write(args.dloss.tensor, {mask.size() + 2.0});
    test.CheckReplay();
  }
}

TEST_P(LinearJsd, RefusesBadArguments) {
  OpTester test = MakeTester();
  const ForwardArgs args = WithSureTeacher(test, kBF16, 3, 8, kBatchMean);
  EXPECT_INVALID(test, kForward, args, weight, kAbsent);
  EXPECT_INVALID(test, kForward, args, teacher_x, kAbsent);
  EXPECT_INVALID(test, kForward, args, teacher_x, WithDtype(args.teacher_x, kF16));
  EXPECT_INVALID(test, kForward, args, teacher_x, Slice(args.teacher_x, 0, 0, 2));
  EXPECT_INVALID(test, kForward, args, teacher_x, Slice(args.teacher_x, 1, 0, 0));
  EXPECT_INVALID(test, kForward, args, teacher_weight, kAbsent);
  EXPECT_INVALID(test, kForward, args, teacher_weight, Slice(args.teacher_weight, 0, 0, 7));
  EXPECT_INVALID(test, kForward, args, dx, args.teacher_x);
  EXPECT_INVALID(test, kForward, args, dweight, args.weight);
  EXPECT_INVALID(test, kForward, args, beta, 1.5);
  for (const double bad : {0.0, -1.0, 1e-50, kInfinity, kNan}) {
    EXPECT_INVALID(test, kForward, args, temperature, bad);
  }
  EXPECT_INVALID(test, kForward, args, reduction, STEPFUSE_REDUCTION_MEAN);
  EXPECT_INVALID(test, kForward, args, reduction, kNone);
  EXPECT_UNSUPPORTED(test, kForward, args, teacher_x, FirstRowRepeated(args.teacher_x));
  EXPECT_UNSUPPORTED(test, kForward, args, teacher_weight, Transposed(args.teacher_weight));
  const BackwardArgs backward = WithDistillation(args, kBackward.Defaults());
  EXPECT_INVALID(test, kBackward, backward, dtoken_loss, test.Normal(kF32, {3}));

  ForwardArgs no_gradient = args;
  no_gradient.dweight = kAbsent;
  EXPECT_INVALID(test, kForward, no_gradient, weight, Slice(args.weight, 0, 0, 0));
}

}  // namespace
}  // namespace stepfuse::test
