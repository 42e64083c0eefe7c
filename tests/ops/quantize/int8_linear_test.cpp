// The INT8 linear layer: each call against its operands, and the whole against the exact layer.
#include <array>
#include <cmath>
#include <numeric>

#include "ops/quantize/int8_suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_int8_linear_forward_args;
using BackwardArgs = stepfuse_int8_linear_backward_args;

void VerifyForward(OpTester& test, const ForwardArgs& args) {
  ExpectWeightProduct(test, args.y, BiasAndAddend(test, args.y, args.bias, args.addend),
                      {args.q, args.scale}, args.weight, args.balance, /*summed=*/1);
}

void VerifyBackward(OpTester& test, const BackwardArgs& args) {
  ExpectWeightProduct(test, args.dx, BiasAndAddend(test, args.dx, kAbsent, args.dsum),
                      {args.q, args.scale}, args.weight, args.balance, /*summed=*/0);
  ExpectProduct(test, args.dweight,
                test.StartOfSum(args.dweight, Count(args.dweight), args.accumulate != 0),
                {args.q_transposed, args.scale_transposed}, {args.x_transposed, args.x_scale});
  if (!IsGiven(args.dweight_norm)) return;
  const Values dweight = test.After(args.dweight);
  const double norm =
      std::sqrt(std::inner_product(dweight.begin(), dweight.end(), dweight.begin(), 0.0));
  const double got = test.After(args.dweight_norm)[0];
  // Rounding dweight moves its norm by at most half an ulp.
  if (std::isfinite(norm) && norm < 1e18) {
    EXPECT_NEAR(got, norm, norm * (args.dweight.dtype == kF32 ? 1e-5 : 0x1p-8) + 1e-18);
  } else if (!std::isfinite(norm)) {
    EXPECT_FALSE(std::isfinite(got));
  }
}

const auto kForward =
    OPERATOR(int8_linear_forward, VerifyForward, INPUT(q), INPUT(scale), INPUT(balance),
             INPUT(weight), INPUT(bias), INPUT(addend), OUTPUT(y), OPTION(unbalanced, 0));
const auto kBackward =
    OPERATOR(int8_linear_backward, VerifyBackward, INPUT(q), INPUT(scale), INPUT(balance),
             INPUT(q_transposed), INPUT(scale_transposed), INPUT(x_transposed), INPUT(x_scale),
             INPUT(weight), INPUT(dsum), OUTPUT(dx), OUTPUT(dweight), OPTION(accumulate, 0),
             OUTPUT(dweight_norm), OPTION(unbalanced, 0));

struct Layer {
  Tensor x;
  Tensor weight;
  Tensor dy;
};

// `size` is the rows, inputs and outputs.
Layer DrawLayer(OpTester& test, Dtype dtype, const Shape& size) {
  return {test.Normal(dtype, {size[0], size[1]}),
          test.Normal(test.random().ParameterDtype(dtype), {size[2], size[1]}, 0, 0.05),
          test.Normal(dtype, {size[0], size[2]})};
}

struct Passes {
  ForwardArgs forward;
  BackwardArgs backward;
};

// Quantises x and dy. The passes have no results yet.
Passes Quantize(OpTester& test, const Layer& layer, bool balances) {
  const auto x = QuantizeArgsFor(test, layer.x, {.balance = balances});
  const auto dy = QuantizeArgsFor(test, layer.dy, {.balance = balances});
  EXPECT_EQ(test.Try(kInt8Quantize(x)), STEPFUSE_OK) << stepfuse_last_error();
  EXPECT_EQ(test.Try(kInt8Quantize(dy)), STEPFUSE_OK) << stepfuse_last_error();
  Passes passes{kForward.From(kInt8Quantize(x)), kBackward.From(kInt8Quantize(dy))};
  passes.forward.weight = passes.backward.weight = layer.weight;
  passes.forward.unbalanced = passes.backward.unbalanced = !balances;
  passes.backward.x_transposed = x.q_transposed;
  passes.backward.x_scale = x.scale_transposed;
  return passes;
}

Passes DrawPasses(OpTester& test, Dtype dtype, const Shape& size) {
  const Layer layer = DrawLayer(test, dtype, size);
  auto [forward, backward] = Quantize(test, layer, test.Gives(0.5));
  if (test.Gives(0.5)) forward.bias = test.Normal(test.random().FloatDtype(), {size[2]});
  if (test.Gives(0.5)) forward.addend = test.Normal(dtype, ShapeOf(layer.dy));
  forward.y =
      IsGiven(forward.addend) ? test.OutputOver({forward.addend}) : test.OutputLike(layer.dy);
  if (test.Gives()) {
    if (test.Gives(0.5)) backward.dsum = test.Normal(dtype, ShapeOf(layer.x));
    backward.dx =
        IsGiven(backward.dsum) ? test.OutputOver({backward.dsum}) : test.OutputLike(layer.x);
  }
  if (test.Gives()) {
    backward.accumulate = test.random().Chance();
    backward.dweight =
        test.ParameterGradient(dtype, ShapeOf(layer.weight), backward.accumulate != 0);
    if (backward.dweight.dtype != kF16 && test.Gives(0.5))
      backward.dweight_norm = test.Output(kF32, {});
  } else {
    backward.q_transposed = backward.scale_transposed = kAbsent;
    backward.x_transposed = backward.x_scale = kAbsent;
  }
  return {forward, backward};
}

void CheckPasses(OpTester& test, const Passes& passes) {
  test.Check(kForward(passes.forward));
  test.Check(kBackward(passes.backward));
}

void ExerciseLinear(OpTester& test, Dtype dtype, const Shape& shape) {
  const int64_t outputs = test.random().OneOf({5, 24, 32});
  CheckPasses(test, DrawPasses(test, dtype, {ContractRows(test, shape), shape.back(), outputs}));
}

TEST_INT8_OPERATOR(Int8Linear, ExerciseLinear, 64);

TEST_P(Int8Linear, TakesSeveralRunsInEachSum) {
  uint64_t seed = 0;
  for (const Shape& size : {Shape{3, 288, 544}, {5, 515, 259}, {520, 32, 24}}) {
    OpTester test = MakeTester({.seed = ++seed});
    CheckPasses(test, DrawPasses(test, kFloatDtypes[seed % 3], size));
  }
}

// Whole and partial tiles, by the kernel for each width.
TEST_P(Int8Linear, FindsTheNormOfSeveralTiles) {
  uint64_t seed = 0;
  for (const Shape& size : {Shape{4, 288, 300}, {4, 259, 130}, {4, 288, 300}}) {
    OpTester test = MakeTester({.seed = ++seed});
    BackwardArgs args = DrawPasses(test, seed == 3 ? kF32 : kBF16, size).backward;
    args.dx = args.dsum = kAbsent;
    args.dweight_norm = test.Output(kF32, {});
    test.Check(kBackward(args));
  }
}

TEST_P(Int8Linear, TakesALayerOfNoInputsOrOutputs) {
  for (const Shape& size : {Shape{3, 0, 32}, {3, 32, 0}}) {
    OpTester test = MakeTester();
    CheckPasses(test, DrawPasses(test, kBF16, size));
  }
}

// The weight's columns are too long to stay on chip, and then dweight's sums too long for 32 bits.
TEST_P(Int8Linear, TakesALargeNumberOfOutputsOrRows) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all sizes";
  for (const Shape& size : {Shape{3, 32, 120000}, {131000, 32, 8}}) {
    OpTester test = MakeTester();
    BackwardArgs args = DrawPasses(test, kF32, size).backward;
    // The other result has only short sums, and would take the reference most of a minute.
    if (size[0] > size[2]) args.dx = args.dsum = kAbsent;
    if (size[0] < size[2]) args.dweight = args.dweight_norm = kAbsent;
    test.Check(kBackward(args));
  }
}

TEST_P(Int8Linear, ShowsANanOrInfinityInAnyInput) {
  for (const Shape& size : {Shape{9, 32, 64}, {3, 21, 13}}) {
    OpTester test = MakeTester();
    const Passes passes = DrawPasses(test, kBF16, size);
    CheckSpecialValuesAreShown(test, kForward(passes.forward));
    CheckSpecialValuesAreShown(test, kBackward(passes.backward));
  }
}

TEST_P(Int8Linear, RefusesBadArguments) {
  OpTester test = MakeTester();
  const Passes passes = DrawPasses(test, kBF16, {4, 48, 24});
  const ForwardArgs& forward = passes.forward;
  const BackwardArgs& backward = passes.backward;
  EXPECT_REFUSAL(test, kForward, forward, q, Slice(forward.q, 1, 0, 48), INVALID_ARGUMENT, SHAPE,
                 q);
  EXPECT_REFUSAL(test, kForward, forward, balance, backward.balance, INVALID_ARGUMENT, SHAPE,
                 balance);
  EXPECT_REFUSAL(test, kForward, forward, balance, kAbsent, INVALID_ARGUMENT, MISSING, balance);
  EXPECT_REFUSAL(test, kBackward, backward, balance, kAbsent, INVALID_ARGUMENT, MISSING, balance);
  EXPECT_REFUSAL(test, kForward, forward, unbalanced, 1, INVALID_ARGUMENT, COMBINATION, balance);
  EXPECT_REFUSAL(test, kForward, forward, weight, kAbsent, INVALID_ARGUMENT, MISSING, weight);
  EXPECT_REFUSAL(test, kForward, forward, y, kAbsent, INVALID_ARGUMENT, MISSING, y);
  EXPECT_REFUSAL(test, kBackward, backward, dx, kAbsent, INVALID_ARGUMENT, COMBINATION, dsum);
  EXPECT_REFUSAL(test, kBackward, backward, x_transposed, kAbsent, INVALID_ARGUMENT, COMBINATION,
                 dweight);
  EXPECT_REFUSAL(test, kBackward, backward, accumulate, 2, INVALID_ARGUMENT, VALUE, accumulate);
  BackwardArgs with_norm = backward;
  with_norm.dweight_norm = test.Output(kF32, {});
  EXPECT_REFUSAL(test, kBackward, with_norm, dweight, test.Output(kF16, {24, 48}), INVALID_ARGUMENT,
                 COMBINATION, dweight_norm);
}

// y, dx and dweight.
using Results = std::array<Values, 3>;
enum Result : uint8_t { kY, kDx, kDweight };

Results RunLayer(OpTester& test, const Layer& layer, bool balances = true) {
  Passes passes = Quantize(test, layer, balances);
  passes.forward.y = test.Output(kF32, ShapeOf(layer.dy));
  passes.backward.dx = test.Output(kF32, ShapeOf(layer.x));
  passes.backward.dweight = test.Output(kF32, ShapeOf(layer.weight));
  CheckPasses(test, passes);
  return {test.After(passes.forward.y), test.After(passes.backward.dx),
          test.After(passes.backward.dweight)};
}

// a b^T, for rows of k.
Values Product(const Values& a, const Values& b, size_t k) {
  Values out;
  for (size_t i = 0; i < a.size(); i += k) {
    for (size_t j = 0; j < b.size(); j += k) {
      out.push_back(std::inner_product(&a[i], &a[i] + k, &b[j], 0.0));
    }
  }
  return out;
}

Results ExactResults(const OpTester& test, const Layer& layer) {
  const auto product = [&](const Tensor& a, const Tensor& b) {
    return Product(test.After(a), test.After(b), Width(a));
  };
  return {product(layer.x, layer.weight), product(layer.dy, Transposed(layer.weight)),
          product(Transposed(layer.dy), Transposed(layer.x))};
}

// A rotated row is close to normal, and its largest value is within about 3.5 deviations. Rounding
// to steps of 1/127 of that is an error of 0.8% for each operand. With a few roundings to BF16, of
// 0.17% each, the squares add up to this.
constexpr double kInt8Error = 0.012;

void Multiply(OpTester& test, const Tensor& view, double factor) {
  Values values = test.After(view);
  for (double& value : values) value *= factor;
  test.Write(view, values);
}

TEST_P(Int8Linear, ErrsNoMoreThanRoundingToInt8Explains) {
  for (const bool balances : {true, false}) {
    for (const double magnitude : {1e-15, 1.0, 1e15}) {
      OpTester test = MakeTester();
      const Layer layer = DrawLayer(test, kBF16, {70, 480, 45});
      Multiply(test, layer.x, magnitude);
      Multiply(test, layer.dy, magnitude);
      const Results got = RunLayer(test, layer, balances), want = ExactResults(test, layer);
      for (const Result result : {kY, kDx, kDweight}) {
        EXPECT_LT(RelativeError(got[result], want[result]), kInt8Error)
            << "result " << +result << " at " << magnitude;
      }
    }
  }
}

// A run with at most 64 values rotates to copies of them, whose rounding errors add up as if it
// were full.
TEST_P(Int8Linear, ErrsOnAShortLastRunAsOnAFullOne) {
  OpTester test = MakeTester();
  const Layer layer = DrawLayer(test, kBF16, {70, 288, 45});
  EXPECT_LT(RelativeError(RunLayer(test, layer)[kY], ExactResults(test, layer)[kY]),
            kInt8Error * std::sqrt(512.0 / 288));
}

// Fine-tuning in F32 from a BF16 model starts with updates that rounding to BF16 would undo.
TEST_P(Int8Linear, SeesAnUpdateOfLessThanAnUlpOfBf16) {
  constexpr double kUpdate = 0x1p-10;
  OpTester test = MakeTester();
  Layer layer = DrawLayer(test, kBF16, {64, 512, 96});
  layer.weight = test.Normal(kF32, ShapeOf(layer.weight));
  Values weights = test.After(layer.weight);
  for (double& weight : weights) weight = Round(kBF16, weight);
  test.Write(layer.weight, weights);
  const Values before = RunLayer(test, layer)[kY];
  Multiply(test, layer.weight, 1 + kUpdate);
  const Values after = RunLayer(test, layer)[kY];
  const auto dot = [&](const Values& y) {
    return std::inner_product(y.begin(), y.end(), before.begin(), 0.0);
  };
  EXPECT_NEAR(dot(after) / dot(before) - 1, kUpdate, kUpdate / 2);
}

TEST_P(Int8Linear, GivesZerosForZeros) {
  OpTester test = MakeTester();
  const Layer layer = DrawLayer(test, kBF16, {5, 32, 24});
  test.Write(layer.x, {0});
  test.Write(layer.dy, {0});
  for (const Values& result : RunLayer(test, layer)) EXPECT_EQ(LargestMagnitude(result), 0);
}

constexpr int64_t kOutlierColumns[] = {7, 100, 300, 411};

TEST_P(Int8Linear, RotationRescuesOutlierColumns) {
  OpTester test = MakeTester();
  const Layer layer = DrawLayer(test, kBF16, {32, 512, 32});
  for (const int64_t column : kOutlierColumns) Multiply(test, Slice(layer.x, 1, column, 1), 50);
  Values unrotated;
  for (int64_t row = 0; row < layer.x.shape[0]; ++row) {
    const Values x = test.After(Slice(layer.x, 0, row, 1));
    const double scale = LargestMagnitude(x) / 127;
    for (const double value : x) unrotated.push_back(std::rint(value / scale) * scale);
  }
  const Values want = ExactResults(test, layer)[kY];
  EXPECT_GT(RelativeError(Product(unrotated, test.After(layer.weight), 512), want), 3 * kInt8Error);
  EXPECT_LT(RelativeError(RunLayer(test, layer, /*balances=*/false)[kY], want), kInt8Error);
}

// Large columns that meet small weights, whose noise the rotation spreads over all the others.
TEST_P(Int8Linear, BalanceRescuesOutlierColumnsWithSmallWeights) {
  for (const Result result : {kY, kDx}) {
    OpTester test = MakeTester();
    const Layer layer =
        DrawLayer(test, kBF16, result == kY ? Shape{32, 512, 32} : Shape{32, 32, 512});
    for (const int64_t column : kOutlierColumns) {
      Multiply(test, Slice(result == kY ? layer.x : layer.dy, 1, column, 1), 100);
      Multiply(test, Slice(layer.weight, result == kY ? 1 : 0, column, 1), 0.01);
    }
    const Values want = ExactResults(test, layer)[result];
    EXPECT_GT(RelativeError(RunLayer(test, layer, /*balances=*/false)[result], want),
              5 * kInt8Error);
    // The outliers are still ten times the rest, which adds a third to a row's norm.
    EXPECT_LT(RelativeError(RunLayer(test, layer)[result], want), kInt8Error * 4 / 3);
  }
}

// So a run on the CPU shows what INT8 does to training on a GPU.
TEST_P(Int8Linear, ErrsOnALargeLayerAsTheCpuDoes) {
  if (!OnGpu()) GTEST_SKIP() << "this compares a GPU with the CPU";
  OpTester gpu = MakeTester();
  OpTester cpu(Device::Shared(Backend::kCpu), gpu.conditions());
  const Shape size = {500, 576, 960};
  const Layer layer = DrawLayer(gpu, kBF16, size);
  const Results on_gpu = RunLayer(gpu, layer), on_cpu = RunLayer(cpu, DrawLayer(cpu, kBF16, size));
  const Results exact = ExactResults(gpu, layer);
  for (const Result result : {kY, kDx, kDweight}) {
    EXPECT_LT(RelativeError(on_gpu[result], on_cpu[result]),
              RelativeError(on_gpu[result], exact[result]) / 10)
        << "result " << +result;
  }
}

}  // namespace
}  // namespace stepfuse::test
