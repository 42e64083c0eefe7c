#include "ops/loss/divergence_reference.h"
#include "ops/loss/linear_head_reference.h"
#include "ops/loss/linear_loss_suite.h"
#include "ops/loss/loss_reference.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_linear_jsd_forward_args;
using BackwardArgs = stepfuse_linear_jsd_backward_args;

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

void VerifyForward(OpTester& test, const ForwardArgs& args) { Verify(test, args, kAbsent); }
void VerifyBackward(OpTester& test, const BackwardArgs& args);

const auto kForward =
    OPERATOR(linear_jsd_forward, VerifyForward, INPUT(x), INPUT(weight), INPUT(teacher_x),
             INPUT(teacher_weight), INPUT(row_mask), OPTION(beta, 0.5), OPTION(temperature, 1),
             OPTION(reduction, kBatchMean), OUTPUT(loss), OUTPUT(token_loss), OPTION(dloss, 1),
             OUTPUT(dx), OUTPUT(dweight), OPTION(accumulate, 0));

const auto kBackward =
    OPERATOR(linear_jsd_backward, VerifyBackward, INPUT(x), INPUT(weight), INPUT(teacher_x),
             INPUT(teacher_weight), INPUT(row_mask), OPTION(beta, 0.5), OPTION(temperature, 1),
             OPTION(reduction, kBatchMean), OPTION(dloss, 1), INPUT(dtoken_loss), OUTPUT(dx),
             OUTPUT(dweight), OPTION(accumulate, 0));

// The backward pass is a forward one that is asked for gradients alone.
void VerifyBackward(OpTester& test, const BackwardArgs& args) {
  Verify(test, kForward.From(kBackward(args)), args.dtoken_loss);
}

constexpr double kPeaked = 2;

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
  const Model student = DrawModel(test, dtype, shape, vocab, logit_deviation);
  const Shape teacher_shape = WithWidth(shape, random.OneOf<int64_t>({shape.back(), 5, 16}));
  const Model teacher = DrawModel(test, dtype, teacher_shape, vocab, logit_deviation);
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
  BackwardArgs args = kBackward.From(kForward(forward));
  if (args.reduction == kNone && test.Gives()) {
    args.dtoken_loss =
        test.Normal(test.random().FloatDtype(), TokensOf(args.x), 0.5, 1, Layout::kSpaced);
  }
  test.Check(kBackward(args));
}

constexpr LinearLossSuite<ForwardArgs> kSuite{DrawForward, CheckBothForms, kPeaked, 2};

void ExerciseLinearJsd(OpTester& test, Dtype dtype, const Shape& shape) {
  kSuite.Exercise(test, dtype, shape);
}

// The width of the row kernel's rows is the vocabulary, so it has its own tests, on every back end.
DECLARE_FIXTURE(LinearJsd, true);
INSTANTIATE_ON(LinearJsd, Contract, ContractParams(false, ExerciseLinearJsd, 256));

// The smallest shapes that reach every plan, for the sanitizers.
TEST_P(LinearJsd, TakesEachPlan) {
  kSuite.SweepWorkspace(device(), {1280, 8}, 16, kBF16);
  kSuite.SweepWorkspace(device(), {10, 16}, 900, kBF16);
}

TEST_P(LinearJsd, TakesAnyWorkspaceWithALargeBatch) {
  for (const Dtype dtype : kFloatDtypes) kSuite.SweepWorkspace(device(), {3, 500, 16}, 24, dtype);
}

TEST_P(LinearJsd, TakesAnyWorkspaceWithALargeVocabulary) {
  for (const Dtype dtype : kFloatDtypes) kSuite.SweepWorkspace(device(), {12, 16}, 3001, dtype);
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

    BackwardArgs args = kBackward.From(kForward(forward));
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
  const BackwardArgs backward = kBackward.From(kForward(args));
  EXPECT_INVALID(test, kBackward, backward, dtoken_loss, test.Normal(kF32, {3}));

  ForwardArgs no_gradient = args;
  no_gradient.dweight = kAbsent;
  EXPECT_INVALID(test, kForward, no_gradient, weight, Slice(args.weight, 0, 0, 0));
}

}  // namespace
}  // namespace stepfuse::test
