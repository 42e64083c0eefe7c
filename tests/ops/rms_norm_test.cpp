#include "ops/modulation_reference.h"
#include "ops/norm_reference.h"
#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_rms_norm_forward_args;
using BackwardArgs = stepfuse_rms_norm_backward_args;

void VerifyForward(Rig& rig, const ForwardArgs& args) {
  NormReference norm(rig, args.x, args.weight, args.weight_offset, args.rounding);
  norm.AddResidual(rig.Before(args.residual));
  const Values rstd = norm.Rstd(args.eps);
  if (IsGiven(args.sum)) rig.ExpectValues(args.sum, norm.rows());
  rig.ExpectClose(args.rstd, AsRefs(rstd));
  const auto y = [&](bool rounded) {
    return Modulated(rig, norm.Y(rstd, rounded), args.scale, args.shift);
  };
  rig.ExpectClose(args.y, y(false), norm.RoundsMidway() ? y(true) : Refs{});
  if (IsGiven(args.amax)) rig.ExpectValues(args.amax, {LargestMagnitude(rig.After(args.y))});
}

void VerifyBackward(Rig& rig, const BackwardArgs& args) {
  const NormReference norm(rig, args.x, args.weight, args.weight_offset, args.rounding);
  const Values rstd = rig.Before(args.rstd);
  const Refs dy = AsRefs(rig.Before(args.dy));
  const Refs e = Scaled(rig, dy, args.scale, 1);
  if (IsGiven(args.dx)) {
    Refs dx = norm.Dx(rstd, e);
    const Values dsum = rig.Before(args.dsum);
    for (size_t i = 0; i < dsum.size(); ++i) dx[i] += dsum[i];
    rig.ExpectClose(args.dx, dx);
  }
  norm.ExpectDweight(rig, args.dweight, args.accumulate, rstd, e);
  if (IsGiven(args.dscale)) {
    const auto dscale = [&](bool rounded) {
      return SumInto(rig, args.dscale, Product(norm.Y(rstd, rounded), dy));
    };
    rig.ExpectClose(args.dscale, dscale(false), norm.RoundsMidway() ? dscale(true) : Refs{});
  }
  ExpectSum(rig, args.dshift, dy);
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

ForwardArgs DrawForward(Rig& rig, Dtype dtype, const Shape& shape) {
  Random& random = rig.random();
  ForwardArgs args = kForward.Defaults();
  args.x = rig.Bell(dtype, shape, 0.3, random.OneOf({0.01, 1.0, 20.0}));
  if (rig.Gives()) args.weight = rig.Bell(random.ParameterDtype(dtype), {shape.back()}, 1, 0.5);
  if (rig.Gives(0.5)) args.residual = rig.Bell(dtype, shape);
  args.y = rig.OutputOver({args.x});
  if (IsGiven(args.residual) && rig.Gives()) {
    const bool x_is_taken = args.y.data == args.x.data;
    args.sum = rig.OutputOver({args.residual, x_is_taken ? kAbsent : args.x});
  }
  if (rig.Gives()) args.rstd = rig.Output(kF32, Leading(shape), Layout::kDense);
  args.eps = random.OneOf({args.eps, 1e-6, 0.1});
  args.weight_offset = random.OneOf({0, 0, 1});
  args.rounding = random.OneOf({STEPFUSE_NORM_ROUND_ONCE, STEPFUSE_NORM_ROUND_LLAMA});
  return args;
}

// The backward pass is defined on whatever was saved, so any rows and any rstd will do.
BackwardArgs DrawBackward(Rig& rig, Dtype dtype, const Shape& shape) {
  Random& random = rig.random();
  BackwardArgs args = kBackward.Defaults();
  args.x = rig.Bell(dtype, shape, 0.3, 2);
  args.rstd = rig.Bell(kF32, Leading(shape), 0.5, 0.05, Layout::kDense);
  args.dy = rig.Upstream(args.x);
  if (rig.Gives(0.5)) args.dsum = rig.Upstream(args.x);
  if (rig.Gives(0.8)) args.dx = rig.OutputOver({args.dy, args.dsum});
  args.accumulate = random.Chance();
  if (rig.Gives(0.8)) {
    args.weight = rig.Bell(random.ParameterDtype(dtype), {shape.back()}, 1, 0.5);
    if (rig.Gives()) args.dweight = rig.ParameterGradient(dtype, {shape.back()}, args.accumulate);
  }
  args.weight_offset = random.OneOf({0, 0, 1});
  args.rounding = random.OneOf({STEPFUSE_NORM_ROUND_ONCE, STEPFUSE_NORM_ROUND_LLAMA});
  return args;
}

void ExerciseRmsNorm(Rig& rig, Dtype dtype, const Shape& shape) {
  rig.Check(kForward(DrawForward(rig, dtype, shape)));
  rig.Release();
  rig.Check(kBackward(DrawBackward(rig, dtype, shape)));
}

void ExerciseModulatedRmsNorm(Rig& rig, Dtype dtype, const Shape& shape) {
  rig.Check(kForward(WithModulations(rig, DrawForward(rig, dtype, shape))));
  rig.Release();
  rig.Check(kBackward(WithModulationGradients(rig, DrawBackward(rig, dtype, shape))));
}

void ExerciseMeasuredRmsNorm(Rig& rig, Dtype dtype, const Shape& shape) {
  ForwardArgs args = DrawForward(rig, dtype, shape);
  args.amax = rig.Output(kF32, {});
  rig.Check(kForward(rig.random().Chance() ? WithModulations(rig, args) : args));
}

// Several subjects, because most shared tests give every tensor, and would never run the plain
// norm.
TEST_ROW_OPERATOR(MeasuredRmsNorm, ExerciseMeasuredRmsNorm);
TEST_ROW_OPERATOR(RmsNorm, ExerciseRmsNorm);
TEST_ROW_OPERATOR(ModulatedRmsNorm, ExerciseModulatedRmsNorm);
TEST_MODULATIONS(ModulatedRmsNorm, ExerciseModulatedRmsNorm);

TEST_P(MeasuredRmsNorm, ReportsNan) {
  Rig rig = MakeRig();
  rig.AllowNan();
  ForwardArgs args = kForward.Defaults();
  args.x = rig.Input(kBF16, {3, 2}, {1, 2, kNan, 4, 5, 6});
  args.y = rig.OutputLike(args.x);
  args.amax = rig.Output(kF32, {});
  rig.Check(kForward(args));
  EXPECT_TRUE(std::isnan(rig.After(args.amax)[0]));
}

TEST_P(RmsNorm, TakesRowsOfZeros) {
  Rig rig = MakeRig();
  ForwardArgs args = kForward.Defaults();
  args.x = rig.Input(kBF16, {3, 128}, {0});
  args.y = rig.OutputLike(args.x);
  rig.Check(kForward(args));
  rig.ExpectValues(args.y, {0});
}

TEST_P(RmsNorm, SquaresInFp32) {
  for (const double size : {1e4, 1e-4}) {
    Rig rig = MakeRig();
    ForwardArgs args = kForward.Defaults();
    args.x = rig.Bell(kF16, {3, 1024}, 0, size);
    args.y = rig.OutputLike(args.x);
    args.eps = 1e-12;
    rig.Check(kForward(args));
  }
}

// The error bound alone would let an operator that ignores the option pass.
TEST_P(RmsNorm, LlamaRoundingIsANormWithNoWeightAndThenAProduct) {
  Rig rig = MakeRig();
  ForwardArgs args = kForward.Defaults();
  args.x = rig.Bell(kBF16, {4, 512});
  args.weight = rig.Bell(kBF16, {512}, 1, 0.5);
  args.y = rig.OutputLike(args.x);
  args.rstd = rig.Output(kF32, {4});
  args.rounding = STEPFUSE_NORM_ROUND_LLAMA;
  rig.Check(kForward(args));

  Values want = rig.Before(args.x);
  const Values weight = rig.Before(args.weight);
  const Values rstd = rig.After(args.rstd);
  for (size_t i = 0; i < want.size(); ++i) {
    want[i] = Round(kBF16, Round(kF32, want[i] * rstd[i / 512])) * weight[i % 512];
  }
  rig.ExpectClose(args.y, AsRefs(want));
}

TEST_P(RmsNorm, TakesAnUpstreamGradientWithRowStrideZero) {
  Rig rig = MakeRig();
  BackwardArgs args = DrawBackward(rig, kBF16, {2, 5, 256});
  args.dy = FirstRowRepeated(args.dy);
  rig.Check(kBackward(args));
}

TEST_P(RmsNorm, RefusesColumnStrides) {
  Rig rig = MakeRig();
  const BackwardArgs args = DrawBackward(rig, kBF16, {16, 16});
  const Tensor every_second_column = WithStride(Slice(rig.Bell(kBF16, {16, 32}), 1, 0, 16), 1, 2);
  EXPECT_UNSUPPORTED(rig, kBackward, args, dy, every_second_column);
  EXPECT_UNSUPPORTED(rig, kBackward, args, dy, Transposed(args.dy));
  EXPECT_UNSUPPORTED(rig, kBackward, args, dy, WithStride(FirstRowRepeated(args.dy), 1, 0));
}

TEST_P(RmsNorm, RefusesBadArguments) {
  Rig rig = MakeRig();
  const ForwardArgs forward = DrawForward(rig, kBF16, {2, 3, 16});
  const Tensor uneven_rows = Slice(rig.Bell(kBF16, {2, 4, 16}), 1, 0, 3);
  EXPECT_UNSUPPORTED(rig, kForward, forward, x, uneven_rows);
  EXPECT_INVALID(rig, kForward, forward, x, kAbsent);
  EXPECT_INVALID(rig, kForward, forward, y, kAbsent);
  EXPECT_INVALID(rig, kForward, forward, y, WithDtype(forward.y, kF16));
  EXPECT_INVALID(rig, kForward, forward, y, forward.sum);
  EXPECT_INVALID(rig, kForward, forward, residual, kAbsent);
  EXPECT_INVALID(rig, kForward, forward, weight, WithDtype(forward.weight, kF16));
  EXPECT_INVALID(rig, kForward, forward, rstd, WithDtype(forward.rstd, kBF16));
  EXPECT_INVALID(rig, kForward, forward, eps, -1);
  EXPECT_INVALID(rig, kForward, forward, eps, kNan);
  EXPECT_INVALID(rig, kForward, forward, rounding, 2);

  const BackwardArgs backward = DrawBackward(rig, kBF16, {2, 3, 16});
  EXPECT_INVALID(rig, kBackward, backward, rstd, kAbsent);
  EXPECT_INVALID(rig, kBackward, backward, weight, kAbsent);
  EXPECT_INVALID(rig, kBackward, backward, dx, backward.x);
}

TEST_P(RmsNorm, RepeatsALargeWeightGradientBitForBit) {
  Rig rig = MakeRig({.execution = Execution::kRepeated, .repeats = 50});
  const int64_t rows = OnGpu() ? 8192 : 512;
  BackwardArgs args = kBackward.Defaults();
  // A prime period keeps the rows different without drawing every element.
  args.x = rig.Input(kBF16, {rows, 4096}, rig.random().Bell(100003, 0, 1));
  args.dy = args.x;
  args.rstd = rig.Bell(kF32, {rows}, 1, 0.1);
  args.weight = rig.Bell(kBF16, {4096});
  args.dweight = rig.Output(kF32, {4096});
  rig.Check(kBackward(args));
}

TEST_P(RmsNorm, TakesALargeBatchOfWideRows) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all sizes";
  for (const Dtype dtype : {kF32, kBF16}) {
    // Too wide to stay on chip, and more rows than there are clusters.
    for (const int64_t width : {(1 << 19) - 1, 1 << 19}) {
      Rig rig = MakeRig({.batch_rows = 100});
      rig.Check(kBackward(DrawBackward(rig, dtype, {kTailRows, width})));
    }
  }
}

TEST_P(RmsNorm, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  Rig rig = MakeRig({.batch_rows = 524296});
  ExerciseRmsNorm(rig, kBF16, {kTailRows, 4096});
}

TEST_P(ModulatedRmsNorm, TakesEachSubsetOfTensorsWithEitherRounding) {
  uint64_t seed = 0;
  for (const auto rounding : {STEPFUSE_NORM_ROUND_ONCE, STEPFUSE_NORM_ROUND_LLAMA}) {
    for (const Shape& shape : {Shape{2, 5, 64}, {3, 2, 1283}}) {
      Rig rig = MakeRig({.seed = ++seed, .sample_rank = 1});
      ForwardArgs forward = WithModulations(rig, DrawForward(rig, kBF16, shape));
      BackwardArgs backward = WithModulationGradients(rig, DrawBackward(rig, kBF16, shape));
      forward.sum = kAbsent;
      forward.rounding = backward.rounding = rounding;
      forward.weight_offset = backward.weight_offset = seed % 2;
      CheckEachSubset(rig, kForward(forward), {"weight", "residual", "scale", "shift"});
      CheckEachSubset(rig, kBackward(backward), {"dsum", "dx", "dweight", "dscale", "dshift"});
    }
  }
}

// With an rstd that makes every h the same, the rounding errors add up instead of averaging out.
TEST_P(ModulatedRmsNorm, LlamaRoundingReachesTheGradientOfScale) {
  Rig rig = MakeRig();
  BackwardArgs args = kBackward.Defaults();
  args.x = args.dy = rig.Input(kBF16, {2, 8, 64}, {1});
  args.rstd = rig.Input(kF32, {2, 8}, {1 + 0x1p-9});
  args.scale = rig.Bell(kBF16, {2, 64});
  args.dscale = rig.Output(kF32, {2, 64});
  rig.Check(kBackward(args));
  rig.ExpectValues(args.dscale, {8 + 0x1p-6});
  args.rounding = STEPFUSE_NORM_ROUND_LLAMA;
  rig.Check(kBackward(args));
  rig.ExpectValues(args.dscale, {8});
}

}  // namespace
}  // namespace stepfuse::test
