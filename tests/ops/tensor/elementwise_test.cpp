// Copy, scale-and-add and fill.
#include <numeric>

#include "support/suite.h"

namespace stepfuse::test {
namespace {

using CopyArgs = stepfuse_copy_args;
using ScaleAddArgs = stepfuse_scale_add_args;
using FillArgs = stepfuse_fill_args;

void VerifyCopy(OpTester& test, const CopyArgs& args) {
  if (args.x.dtype == args.out.dtype) {
    if (test.Bits(args.out) != test.Bits(args.x, Moment::kBefore))
      test.Fail("out's bits are not x's");
    return;
  }
  Values out = test.Before(args.x);
  for (double& value : out) value = Round(args.out.dtype, value);
  test.ExpectValues(args.out, out);
}

void VerifyScaleAdd(OpTester& test, const ScaleAddArgs& args) {
  const double alpha = test.Before(args.alpha), beta = test.Before(args.beta);
  const Values y = test.BeforeOr(args.y, Count(args.x), 0);
  Refs out = AsRefs(test.Before(args.x));
  for (size_t i = 0; i < out.size(); ++i) out[i] = alpha * out[i] + beta * y[i];
  test.ExpectClose(args.out, out, args.stochastic_rounding ? 1 : 0.5);
}

// The hash is the library's own choice, so the draws come from a plain fill on the CPU. The
// tests of Fill show that those have the right distribution.
Values Draws(FillArgs args, int64_t count) {
  std::vector<float> draws(count);
  args.out = DenseView(draws.data(), kF32, {count});
  args.shift = 0;
  args.scale = 1;
  const stepfuse_launch launch = Device::Shared(Backend::kCpu).Launch();
  EXPECT_EQ(stepfuse_fill(&launch, &args), STEPFUSE_OK) << stepfuse_last_error();
  return {draws.begin(), draws.end()};
}

void VerifyFill(OpTester& test, const FillArgs& args) {
  if (args.distribution == STEPFUSE_DISTRIBUTION_CONSTANT) {
    return test.ExpectValues(args.out, {Round(args.out.dtype, args.shift)});
  }
  const bool is_normal = args.distribution == STEPFUSE_DISTRIBUTION_NORMAL;
  Refs out = AsRefs(Draws(args, Count(args.out)));
  for (Ref& draw : out) {
    draw = args.shift + args.scale * (is_normal ? AsLogarithm(draw.value) : draw);
  }
  test.ExpectClose(args.out, out);
}

const auto kCopy = OPERATOR(copy, VerifyCopy, INPUT(x), OUTPUT(out));

const auto kScaleAdd = OPERATOR(scale_add, VerifyScaleAdd, INPUT(x), INPUT(y), OUTPUT(out),
                                OPTION(alpha, 1), OPTION(beta, 1), OPTION(stochastic_rounding, 0),
                                OPTION(seed, 0), OPTION(first_index, 0));

const auto kFill =
    OPERATOR(fill, VerifyFill, OUTPUT(out), OPTION(distribution, STEPFUSE_DISTRIBUTION_CONSTANT),
             OPTION(shift, 0), OPTION(scale, 1), OPTION(seed, 0), OPTION(first_index, 0));

// In any layout, and sometimes broadcast along a dimension.
Tensor DrawInput(OpTester& test, Dtype dtype, const Shape& shape) {
  const Tensor view = test.Normal(dtype, shape, 0, 3, Layout::kAny);
  return test.Shares(0.2) ? WithStride(view, test.random().Between(0, view.rank - 1), 0) : view;
}

Tensor DrawOutput(OpTester& test, const Tensor& x, const Tensor& y) {
  if (test.random().Chance()) return test.OutputOver({x, y}, Layout::kAny);
  return test.Output(test.random().FloatDtype(), ShapeOf(x), Layout::kAny);
}

Call CopyCall(const Tensor& x, const Tensor& out) {
  CopyArgs args = kCopy.Defaults();
  args.x = x;
  args.out = out;
  return kCopy(args);
}

void ExerciseCopy(OpTester& test, Dtype dtype, const Shape& shape) {
  const Tensor x = DrawInput(test, dtype, shape);
  test.Check(CopyCall(x, DrawOutput(test, x, kAbsent)));
}

ScaleAddArgs DrawScaleAdd(OpTester& test, Dtype dtype, const Shape& shape) {
  Random& random = test.random();
  ScaleAddArgs args = kScaleAdd.Defaults();
  args.x = DrawInput(test, dtype, shape);
  if (test.Gives()) args.y = DrawInput(test, random.FloatDtype(), shape);
  args.out = DrawOutput(test, args.x, args.y);
  const double alpha = random.OneOf({1.0, -0.37});
  args.alpha = test.Scalar(alpha, random.FloatDtype());
  args.beta = test.Scalar(3, random.OneOf({kF32, kI32, kI64}));
  args.stochastic_rounding = args.out.dtype == kBF16 && random.Chance();
  args.seed = random.Between(0, 9);
  args.first_index = random.OneOf({0, 3});
  return args;
}

void ExerciseScaleAdd(OpTester& test, Dtype dtype, const Shape& shape) {
  test.Check(kScaleAdd(DrawScaleAdd(test, dtype, shape)));
}

FillArgs FillOf(const Tensor& out, stepfuse_distribution distribution, double shift = 0) {
  FillArgs args = kFill.Defaults();
  args.out = out;
  args.distribution = distribution;
  args.shift = shift;
  return args;
}

void ExerciseFill(OpTester& test, Dtype dtype, const Shape& shape) {
  Random& random = test.random();
  FillArgs args = FillOf(test.Output(dtype, shape, Layout::kAny), STEPFUSE_DISTRIBUTION_CONSTANT);
  if (test.Gives()) {
    args.distribution = random.OneOf({STEPFUSE_DISTRIBUTION_UNIFORM, STEPFUSE_DISTRIBUTION_NORMAL});
  }
  args.shift = random.OneOf({0.0, -1.7});
  args.scale = random.OneOf({1.0, 0.02});
  args.seed = random.Between(0, 9);
  args.first_index = random.OneOf<uint64_t>({0, 5, (uint64_t{1} << 32) - 3});
  test.Check(kFill(args));
}

TEST_OPERATOR(Copy, ExerciseCopy, 65536);
TEST_OPERATOR(ScaleAdd, ExerciseScaleAdd, 65536);
TEST_OPERATOR(Fill, ExerciseFill, 65536);

double MeanOfPower(const Values& values, int power) {
  double sum = 0;
  for (const double value : values) sum += std::pow(value, power);
  return sum / values.size();
}

TEST_P(Copy, KeepsTheBitsOfEveryDtype) {
  uint64_t seed = 0;
  for (const Dtype dtype : {kF32, kBF16, kF16, kI32, kI64, kU8, kI8}) {
    for (const Placement placement : {Placement::kPacked, Placement::kScattered}) {
      OpTester test = MakeTester({.seed = ++seed, .placement = placement});
      // Random words, which seen as floats include NaNs with payloads.
      const Tensor words = test.Output(kI64, {2048});
      test.Write(DenseView(words.data, kI32, {4096}),
                 test.random().Integers(4096, INT32_MIN, INT32_MAX));
      const Tensor x = DenseView(words.data, dtype, {2, 1, 2, 3, 1, 2, 2, 41});
      test.Check(CopyCall(x, test.OutputLike(x, Layout::kAny)));
    }
  }
}

TEST_P(Copy, RoundsTiesSubnormalsAndOverflowsToNearestEven) {
  const Values values = {1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1p-11, 1 + 0x3p-11, 0x1p-25,   0x3p-25, 1e-7,
                         65519,      65520,      -1e10,       3.4e38,      kInfinity, kNan};
  for (const Dtype dtype : {kBF16, kF16}) {
    OpTester test = MakeTester();
    const Tensor x = test.Input(kF32, {45}, values);
    test.AllowNan();
    test.Check(CopyCall(x, test.Output(dtype, {45})));
  }
}

TEST_P(Copy, TakesRankZeroAndTransposes) {
  OpTester test = MakeTester();
  const Tensor number = test.Normal(kF32, {});
  test.Check(CopyCall(number, test.Output(kBF16, {})));
  const Tensor matrix = test.Normal(kBF16, {64, 40});
  test.Check(CopyCall(Transposed(matrix), test.Output(kF32, {40, 64})));
}

TEST_P(Copy, RefusesBadArguments) {
  OpTester test = MakeTester();
  const Tensor x = test.Normal(kF32, {8, 8});
  test.ExpectRefused(CopyCall(x, test.Output(kI32, {8, 8})), STEPFUSE_INVALID_ARGUMENT, "out");
  test.ExpectRefused(CopyCall(x, test.Output(kF32, {64})), STEPFUSE_INVALID_ARGUMENT, "out");
  test.ExpectRefused(CopyCall(x, Transposed(x)), STEPFUSE_INVALID_ARGUMENT, "out");
  const Tensor bytes = test.Input(kI8, {8, 8}, {-1});
  test.ExpectRefused(CopyCall(bytes, test.Output(kU8, {8, 8})), STEPFUSE_INVALID_ARGUMENT, "out");
  test.ExpectRefused(CopyCall(x, bytes), STEPFUSE_INVALID_ARGUMENT, "out");
}

// Adds to 1 a sixteenth of bf16's spacing there, which rounding to nearest would lose.
ScaleAddArgs SmallStep(OpTester& test, int64_t count) {
  ScaleAddArgs args = kScaleAdd.Defaults();
  args.x = test.Input(kBF16, {count}, {1});
  args.y = test.Input(kF32, {count}, {0x1p-11});
  args.out = test.OutputLike(args.x);
  args.stochastic_rounding = 1;
  return args;
}

TEST_P(ScaleAdd, RoundsStochasticallyWithoutBias) {
  constexpr int64_t kCount = 1 << 16;
  const double deviation_of_mean = 0x1p-7 * std::sqrt(15.0 / 256 / kCount);
  OpTester test = MakeTester();
  ScaleAddArgs args = SmallStep(test, kCount);
  for (const double sign : {1, -1}) {
    args.alpha.value = args.beta.value = sign;
    test.Check(kScaleAdd(args));
    EXPECT_NEAR(MeanOfPower(test.After(args.out), 1), sign * (1 + 0x1p-11), 5 * deviation_of_mean);
  }
}

TEST_P(ScaleAdd, KeysItsNoiseBySeedAndIndex) {
  OpTester test = MakeTester();
  ScaleAddArgs args = SmallStep(test, 2000);
  test.Check(kScaleAdd(args));
  const Values whole = test.After(args.out);

  ScaleAddArgs piece = SmallStep(test, 1001);
  piece.first_index = 999;
  test.Check(kScaleAdd(piece));
  test.ExpectValues(piece.out, Values(whole.begin() + 999, whole.end()));

  args.seed = 1;
  test.Check(kScaleAdd(args));
  EXPECT_FALSE(test.After(args.out) == whole);
}

TEST_P(ScaleAdd, ReadsAByteScalarWithTheSignOfItsDtype) {
  OpTester test = MakeTester();
  ScaleAddArgs args = DrawScaleAdd(test, kF32, {3, 40});
  args.alpha = test.Scalar(-128, kI8);
  args.beta = test.Scalar(200, kU8);
  test.Check(kScaleAdd(args));
}

TEST_P(ScaleAdd, RefusesBadArguments) {
  OpTester test = MakeTester();
  const ScaleAddArgs args = SmallStep(test, 16);
  EXPECT_INVALID(test, kScaleAdd, args, out, WithDtype(args.out, kF16));
  EXPECT_INVALID(test, kScaleAdd, args, x, kAbsent);
  EXPECT_INVALID(test, kScaleAdd, args, y, WithDtype(args.y, kI32));
}

TEST_P(ScaleAdd, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  OpTester test = MakeTester({.batch_rows = 524296});
  ScaleAddArgs args = kScaleAdd.Defaults();
  args.x = test.Normal(kBF16, {kTailRows, 4096});
  args.out = test.OutputLike(args.x);
  args.alpha.value = 3;
  test.Check(kScaleAdd(args));
  // Every second column, for the strided path.
  args.x = WithStride(Slice(args.x, 1, 0, 2048), 1, 2);
  args.out = test.OutputLike(args.x);
  test.Check(kScaleAdd(args));
}

// Each moment is allowed five deviations of its estimate.
TEST_P(Fill, DrawsTheDistributionsThatItNames) {
  constexpr int64_t kCount = 1 << 17;
  const double five_deviations = 5 / std::sqrt(kCount);
  OpTester test = MakeTester();
  const Tensor out = test.Output(kF32, {kCount});

  test.Check(kFill(FillOf(out, STEPFUSE_DISTRIBUTION_UNIFORM)));
  const Values uniform = test.After(out);
  EXPECT_GE(*std::min_element(uniform.begin(), uniform.end()), 0);
  EXPECT_LT(*std::max_element(uniform.begin(), uniform.end()), 1);
  EXPECT_NEAR(MeanOfPower(uniform, 1), 1.0 / 2, five_deviations * std::sqrt(1.0 / 12));
  EXPECT_NEAR(MeanOfPower(uniform, 2), 1.0 / 3, five_deviations * std::sqrt(4.0 / 45));

  test.Check(kFill(FillOf(out, STEPFUSE_DISTRIBUTION_NORMAL)));
  const Values normal = test.After(out);
  EXPECT_NEAR(MeanOfPower(normal, 1), 0, five_deviations);
  EXPECT_NEAR(MeanOfPower(normal, 2), 1, five_deviations * std::sqrt(2.0));
  EXPECT_NEAR(MeanOfPower(normal, 4), 3, five_deviations * std::sqrt(96.0));
  const double neighbours =
      std::inner_product(normal.begin() + 1, normal.end(), normal.begin(), 0.0);
  EXPECT_NEAR(neighbours / kCount, 0, five_deviations);
}

TEST_P(Fill, KeysItsDrawsBySeedAndIndex) {
  OpTester test = MakeTester();
  const auto draw = [&](uint64_t seed, uint64_t first_index, int64_t count) {
    FillArgs args = FillOf(test.Output(kF32, {count}), STEPFUSE_DISTRIBUTION_NORMAL);
    args.seed = seed;
    args.first_index = first_index;
    test.Check(kFill(args));
    return test.After(args.out);
  };
  const Values whole = draw(7, 0, 100);
  EXPECT_TRUE(draw(7, 37, 63) == Values(whole.begin() + 37, whole.end()));
  EXPECT_FALSE(draw(8, 0, 100) == whole);
  EXPECT_FALSE(draw(7 + (uint64_t{1} << 32), 0, 100) == whole);
  EXPECT_FALSE(draw(7, uint64_t{1} << 32, 100) == whole);
}

TEST_P(Fill, WritesAnyConstantThatTheDtypeHolds) {
  OpTester test = MakeTester({.placement = Placement::kScattered});
  const auto constant = [&](Dtype dtype, double value) {
    return kFill(
        FillOf(test.Output(dtype, {3, 37}, Layout::kAny), STEPFUSE_DISTRIBUTION_CONSTANT, value));
  };
  test.Check(constant(kU8, 255));
  test.Check(constant(kI8, 127));
  test.Check(constant(kI8, -128));
  test.Check(constant(kI32, -16777217));
  test.Check(constant(kI64, 0x1p40 + 1));
  test.Check(constant(kBF16, -kInfinity));
  test.ExpectRefused(constant(kU8, 256), STEPFUSE_INVALID_ARGUMENT, "shift");
  test.ExpectRefused(constant(kI8, 128), STEPFUSE_INVALID_ARGUMENT, "shift");
  test.ExpectRefused(constant(kI8, -129), STEPFUSE_INVALID_ARGUMENT, "shift");
  test.ExpectRefused(constant(kI32, 0.5), STEPFUSE_INVALID_ARGUMENT, "shift");
  test.ExpectRefused(constant(kF16, 1e6), STEPFUSE_INVALID_ARGUMENT, "shift");
}

TEST_P(Fill, RefusesBadArguments) {
  OpTester test = MakeTester();
  const FillArgs args = FillOf(test.Output(kF32, {16}), STEPFUSE_DISTRIBUTION_NORMAL);
  EXPECT_INVALID(test, kFill, args, distribution, 3);
  EXPECT_INVALID(test, kFill, args, out, WithDtype(args.out, kI32));
  EXPECT_INVALID(test, kFill, args, out, WithDtype(args.out, kI8));
  EXPECT_INVALID(test, kFill, args, out, kAbsent);
}

}  // namespace
}  // namespace stepfuse::test
