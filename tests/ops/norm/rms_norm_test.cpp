#include "ops/norm/modulation_reference.h"
#include "ops/norm/norm_reference.h"
#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_rms_norm_forward_args;
using BackwardArgs = stepfuse_rms_norm_backward_args;

void VerifyForward(OpTester& test, const ForwardArgs& args) {
  NormReference norm(test, args.x, args.weight, args.weight_offset, args.rounding);
  norm.AddResidual(test.Before(args.residual));
  const Values rstd = norm.Rstd(args.eps);
  if (IsGiven(args.sum)) test.ExpectValues(args.sum, norm.rows());
  test.ExpectClose(args.rstd, AsRefs(rstd));
  const auto y = [&](bool rounded) {
    return Modulated(test, norm.Y(rstd, rounded), args.scale, args.shift);
  };
  test.ExpectClose(args.y, y(false), norm.RoundsIntermediate() ? y(true) : Refs{});
  if (IsGiven(args.amax)) test.ExpectValues(args.amax, {LargestMagnitude(test.After(args.y))});
}

void VerifyBackward(OpTester& test, const BackwardArgs& args) {
  const NormReference norm(test, args.x, args.weight, args.weight_offset, args.rounding);
  const Values rstd = test.Before(args.rstd);
  const Refs dy = AsRefs(test.Before(args.dy));
  const Refs e = Scaled(test, dy, args.scale, 1);
  if (IsGiven(args.dx)) {
    Refs dx = norm.Dx(rstd, e);
    const Values dsum = test.Before(args.dsum);
    for (size_t i = 0; i < dsum.size(); ++i) dx[i] += dsum[i];
    test.ExpectClose(args.dx, dx);
  }
  norm.ExpectDweight(test, args.dweight, args.accumulate, rstd, e);
  if (IsGiven(args.dscale)) {
    const auto dscale = [&](bool rounded) {
      return SumInto(test, args.dscale, Product(norm.Y(rstd, rounded), dy));
    };
    test.ExpectClose(args.dscale, dscale(false), norm.RoundsIntermediate() ? dscale(true) : Refs{});
  }
  ExpectSum(test, args.dshift, dy);
}

const auto kForward =
    OPERATOR(rms_norm_forward, VerifyForward, INPUT(x), INPUT(weight), INPUT(residual), OUTPUT(y),
             OUTPUT(sum), OUTPUT(rstd), OPTION(eps, 0x1p-23), OPTION(weight_offset, 0),
             OPTION(rounding, STEPFUSE_NORM_ROUND_ONCE), INPUT(scale), INPUT(shift), OUTPUT(amax));

const auto kBackward =
    OPERATOR(rms_norm_backward, VerifyBackward, INPUT(dy), INPUT(x), INPUT(weight), INPUT(rstd),
             INPUT(dsum), OUTPUT(dx), OUTPUT(dweight), OPTION(weight_offset, 0),
             OPTION(rounding, STEPFUSE_NORM_ROUND_ONCE), OPTION(accumulate, 0), INPUT(scale),
             OUTPUT(dscale), OUTPUT(dshift));

ForwardArgs DrawForward(OpTester& test, Dtype dtype, const Shape& shape) {
  Random& random = test.random();
  ForwardArgs args = kForward.Defaults();
  args.x = test.Normal(dtype, shape, 0.3, random.OneOf({0.01, 1.0, 20.0}));
  if (test.Gives()) args.weight = test.Normal(random.ParameterDtype(dtype), {shape.back()}, 1, 0.5);
  if (test.Gives(0.5)) args.residual = test.Normal(dtype, shape);
  args.y = test.OutputOver({args.x});
  if (IsGiven(args.residual) && test.Gives()) {
    const bool x_is_taken = args.y.data == args.x.data;
    args.sum = test.OutputOver({args.residual, x_is_taken ? kAbsent : args.x});
  }
  if (test.Gives()) args.rstd = test.Output(kF32, Leading(shape), Layout::kDense);
  args.eps = random.OneOf({args.eps, 1e-6, 0.1});
  args.weight_offset = random.OneOf({0, 0, 1});
  args.rounding = random.OneOf({STEPFUSE_NORM_ROUND_ONCE, STEPFUSE_NORM_ROUND_LLAMA});
  return args;
}

// The backward pass is defined on whatever was saved, so any rows and any rstd will do.
BackwardArgs DrawBackward(OpTester& test, Dtype dtype, const Shape& shape) {
  Random& random = test.random();
  BackwardArgs args = kBackward.Defaults();
  args.x = test.Normal(dtype, shape, 0.3, 2);
  args.rstd = test.Normal(kF32, Leading(shape), 0.5, 0.05, Layout::kDense);
  args.dy = test.Upstream(args.x);
  if (test.Gives(0.5)) args.dsum = test.Upstream(args.x);
  if (test.Gives(0.8)) args.dx = test.OutputOver({args.dy, args.dsum});
  args.accumulate = random.Chance();
  if (test.Gives(0.8)) {
    args.weight = test.Normal(random.ParameterDtype(dtype), {shape.back()}, 1, 0.5);
    if (test.Gives()) args.dweight = test.ParameterGradient(dtype, {shape.back()}, args.accumulate);
  }
  args.weight_offset = random.OneOf({0, 0, 1});
  args.rounding = random.OneOf({STEPFUSE_NORM_ROUND_ONCE, STEPFUSE_NORM_ROUND_LLAMA});
  return args;
}

void ExerciseRmsNorm(OpTester& test, Dtype dtype, const Shape& shape) {
  test.Check(kForward(DrawForward(test, dtype, shape)));
  test.Release();
  test.Check(kBackward(DrawBackward(test, dtype, shape)));
}

void ExerciseModulatedRmsNorm(OpTester& test, Dtype dtype, const Shape& shape) {
  test.Check(kForward(WithModulations(test, DrawForward(test, dtype, shape))));
  test.Release();
  test.Check(kBackward(WithModulationGradients(test, DrawBackward(test, dtype, shape))));
}

void ExerciseMeasuredRmsNorm(OpTester& test, Dtype dtype, const Shape& shape) {
  ForwardArgs args = DrawForward(test, dtype, shape);
  args.amax = test.Output(kF32, {});
  test.Check(kForward(test.random().Chance() ? WithModulations(test, args) : args));
}

// Several params, because most shared tests give every tensor, and would never run the plain
// norm.
TEST_ROW_OPERATOR(MeasuredRmsNorm, ExerciseMeasuredRmsNorm);
TEST_ROW_OPERATOR(RmsNorm, ExerciseRmsNorm);
TEST_ROW_OPERATOR(ModulatedRmsNorm, ExerciseModulatedRmsNorm);
TEST_MODULATIONS(ModulatedRmsNorm, ExerciseModulatedRmsNorm);

TEST_P(MeasuredRmsNorm, ReportsNan) {
  OpTester test = MakeTester();
  test.AllowNan();
  ForwardArgs args = kForward.Defaults();
  args.x = test.Input(kBF16, {3, 2}, {1, 2, kNan, 4, 5, 6});
  args.y = test.OutputLike(args.x);
  args.amax = test.Output(kF32, {});
  test.Check(kForward(args));
  EXPECT_TRUE(std::isnan(test.After(args.amax)[0]));
}

TEST_P(RmsNorm, TakesRowsOfZeros) {
  OpTester test = MakeTester();
  ForwardArgs args = kForward.Defaults();
  args.x = test.Input(kBF16, {3, 128}, {0});
  args.y = test.OutputLike(args.x);
  test.Check(kForward(args));
  test.ExpectValues(args.y, {0});
}

TEST_P(RmsNorm, SquaresInFp32) {
  for (const double size : {1e4, 1e-4}) {
    OpTester test = MakeTester();
    ForwardArgs args = kForward.Defaults();
    args.x = test.Normal(kF16, {3, 1024}, 0, size);
    args.y = test.OutputLike(args.x);
    args.eps = 1e-12;
    test.Check(kForward(args));
  }
}

// The error bound alone would let an operator that ignores the option pass.
TEST_P(RmsNorm, LlamaRoundingIsANormWithNoWeightAndThenAProduct) {
  OpTester test = MakeTester();
  ForwardArgs args = kForward.Defaults();
  args.x = test.Normal(kBF16, {4, 512});
  args.weight = test.Normal(kBF16, {512}, 1, 0.5);
  args.y = test.OutputLike(args.x);
  args.rstd = test.Output(kF32, {4});
  args.rounding = STEPFUSE_NORM_ROUND_LLAMA;
  test.Check(kForward(args));

  Values want = test.Before(args.x);
  const Values weight = test.Before(args.weight);
  const Values rstd = test.After(args.rstd);
  for (size_t i = 0; i < want.size(); ++i) {
    want[i] = Round(kBF16, Round(kF32, want[i] * rstd[i / 512])) * weight[i % 512];
  }
  test.ExpectClose(args.y, AsRefs(want));
}

TEST_P(RmsNorm, TakesAnUpstreamGradientWithRowStrideZero) {
  OpTester test = MakeTester();
  BackwardArgs args = DrawBackward(test, kBF16, {2, 5, 256});
  args.dy = FirstRowRepeated(args.dy);
  test.Check(kBackward(args));
}

TEST_P(RmsNorm, RefusesColumnStrides) {
  OpTester test = MakeTester();
  const BackwardArgs args = DrawBackward(test, kBF16, {16, 16});
  const Tensor every_second_column =
      WithStride(Slice(test.Normal(kBF16, {16, 32}), 1, 0, 16), 1, 2);
  EXPECT_UNSUPPORTED(test, kBackward, args, dy, every_second_column);
  EXPECT_UNSUPPORTED(test, kBackward, args, dy, Transposed(args.dy));
  EXPECT_UNSUPPORTED(test, kBackward, args, dy, WithStride(FirstRowRepeated(args.dy), 1, 0));
}

TEST_P(RmsNorm, RefusesBadArguments) {
  OpTester test = MakeTester();
  const ForwardArgs forward = DrawForward(test, kBF16, {2, 3, 16});
  const Tensor uneven_rows = Slice(test.Normal(kBF16, {2, 4, 16}), 1, 0, 3);
  EXPECT_UNSUPPORTED(test, kForward, forward, x, uneven_rows);
  EXPECT_INVALID(test, kForward, forward, x, kAbsent);
  EXPECT_INVALID(test, kForward, forward, y, kAbsent);
  EXPECT_INVALID(test, kForward, forward, y, WithDtype(forward.y, kF16));
  EXPECT_INVALID(test, kForward, forward, y, forward.sum);
  EXPECT_INVALID(test, kForward, forward, residual, kAbsent);
  EXPECT_INVALID(test, kForward, forward, weight, WithDtype(forward.weight, kF16));
  EXPECT_INVALID(test, kForward, forward, rstd, WithDtype(forward.rstd, kBF16));
  EXPECT_INVALID(test, kForward, forward, eps, -1);
  EXPECT_INVALID(test, kForward, forward, eps, kNan);
  EXPECT_INVALID(test, kForward, forward, rounding, 2);

  const BackwardArgs backward = DrawBackward(test, kBF16, {2, 3, 16});
  EXPECT_INVALID(test, kBackward, backward, rstd, kAbsent);
  EXPECT_INVALID(test, kBackward, backward, weight, kAbsent);
  EXPECT_INVALID(test, kBackward, backward, dx, backward.x);
}

TEST_P(RmsNorm, RepeatsALargeWeightGradientBitForBit) {
  OpTester test = MakeTester({.execution = Execution::kRepeated, .repeats = 50});
  const int64_t rows = OnGpu() ? 8192 : 512;
  BackwardArgs args = kBackward.Defaults();
  // A prime period keeps the rows different without drawing every element.
  args.x = test.Input(kBF16, {rows, 4096}, test.random().Normal(100003, 0, 1));
  args.dy = args.x;
  args.rstd = test.Normal(kF32, {rows}, 1, 0.1);
  args.weight = test.Normal(kBF16, {4096});
  args.dweight = test.Output(kF32, {4096});
  test.Check(kBackward(args));
}

TEST_P(RmsNorm, TakesALargeBatchOfWideRows) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all sizes";
  for (const Dtype dtype : {kF32, kBF16}) {
    // Too wide to stay on chip, and more rows than there are clusters.
    for (const int64_t width : {(1 << 19) - 1, 1 << 19}) {
      OpTester test = MakeTester({.batch_rows = 100});
      test.Check(kBackward(DrawBackward(test, dtype, {kTailRows, width})));
    }
  }
}

TEST_P(RmsNorm, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  OpTester test = MakeTester({.batch_rows = 524296});
  ExerciseRmsNorm(test, kBF16, {kTailRows, 4096});
}

TEST_P(ModulatedRmsNorm, TakesEachSubsetOfTensorsWithEitherRounding) {
  uint64_t seed = 0;
  for (const auto rounding : {STEPFUSE_NORM_ROUND_ONCE, STEPFUSE_NORM_ROUND_LLAMA}) {
    for (const Shape& shape : {Shape{2, 5, 64}, {3, 2, 1283}}) {
      OpTester test = MakeTester({.seed = ++seed, .sample_rank = 1});
      ForwardArgs forward = WithModulations(test, DrawForward(test, kBF16, shape));
      BackwardArgs backward = WithModulationGradients(test, DrawBackward(test, kBF16, shape));
      forward.sum = kAbsent;
      forward.rounding = backward.rounding = rounding;
      forward.weight_offset = backward.weight_offset = seed % 2;
      CheckEachSubset(test, kForward(forward), {"weight", "residual", "scale", "shift"});
      CheckEachSubset(test, kBackward(backward), {"dsum", "dx", "dweight", "dscale", "dshift"});
    }
  }
}

// With an rstd that makes every h the same, the rounding errors add up instead of averaging out.
TEST_P(ModulatedRmsNorm, LlamaRoundingReachesTheGradientOfScale) {
  OpTester test = MakeTester();
  BackwardArgs args = kBackward.Defaults();
  args.x = args.dy = test.Input(kBF16, {2, 8, 64}, {1});
  args.rstd = test.Input(kF32, {2, 8}, {1 + 0x1p-9});
  args.scale = test.Normal(kBF16, {2, 64});
  args.dscale = test.Output(kF32, {2, 64});
  test.Check(kBackward(args));
  test.ExpectValues(args.dscale, {8 + 0x1p-6});
  args.rounding = STEPFUSE_NORM_ROUND_LLAMA;
  test.Check(kBackward(args));
  test.ExpectValues(args.dscale, {8});
}

}  // namespace
}  // namespace stepfuse::test
