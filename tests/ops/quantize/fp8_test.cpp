#include "ops/quantize/swiglu_reference.h"
#include "support/suite.h"

namespace stepfuse::test {
namespace {

using AbsMaxArgs = stepfuse_abs_max_args;
using QuantizeArgs = stepfuse_fp8_quantize_args;
using ForwardArgs = stepfuse_fp8_swiglu_forward_args;
using BackwardArgs = stepfuse_fp8_swiglu_backward_args;
using ProductArgs = stepfuse_scaled_matmul_args;

constexpr int kSign = 0x80;
constexpr int kNanCode = 0x7f;

// The finite magnitudes, by code.
Values Magnitudes(Dtype dtype) {
  const int steps = dtype == kE4M3 ? 8 : 4;
  const double largest = dtype == kE4M3 ? 448 : 57344;
  double spacing = dtype == kE4M3 ? 0x1p-9 : 0x1p-16;
  Values magnitudes{0};
  while (magnitudes.back() < largest) {
    if (magnitudes.back() >= 2 * steps * spacing) spacing *= 2;
    magnitudes.push_back(magnitudes.back() + spacing);
  }
  return magnitudes;
}

int NearestCode(const Values& magnitudes, double value) {
  if (std::isnan(value)) return kNanCode;
  const double size = std::min(std::abs(value), magnitudes.back());
  int code = std::lower_bound(magnitudes.begin(), magnitudes.end(), size) - magnitudes.begin();
  if (code > 0) {
    const double middle = (magnitudes[code - 1] + magnitudes[code]) / 2;
    if (size < middle || (size == middle && code % 2 == 1)) --code;
  }
  return std::signbit(value) ? code + kSign : code;
}

double ScaleFor(Dtype format, double amax) {
  const double largest = Magnitudes(format).back();
  double scale = std::isfinite(amax) ? 0x1p-100 : kNan;
  while (amax / scale > largest) scale *= format == kE4M3 ? 2 : 16;
  return scale;
}

template <class Args>
Dtype FormatOf(const Args& args) {
  return IsGiven(args.q) ? args.q.dtype : args.q_transposed.dtype;
}

// An exact reference allows one code. Any other allows those of every value within its error.
void ExpectCodes(OpTester& test, const Tensor& q, const Refs& want, double scale, double error) {
  if (!IsGiven(q)) return;
  const Values magnitudes = Magnitudes(q.dtype), got = test.After(q);
  const auto in_order = [](int code) { return code < kSign ? code : kSign - 1 - code; };
  for (size_t i = 0; i < want.size(); ++i) {
    const auto code_at = [&](double side) {
      const double shift = error == 0 ? -0.0 : side * (error * want[i].size + 1e-30);
      return in_order(NearestCode(magnitudes, (want[i].value + shift) / scale));
    };
    const int code = in_order(static_cast<int>(got[i]));
    if (code < code_at(-1) || code > code_at(1)) {
      return test.Fail("element " + std::to_string(i) + " has code " + std::to_string(got[i]) +
                       ", for " + std::to_string(want[i].value / scale));
    }
  }
}

Tensor ByRow(const Tensor& transposed) {
  return IsGiven(transposed) ? Transposed(transposed) : kAbsent;
}

template <class Args>
void ExpectQuantized(OpTester& test, const Args& args, const Refs& want, double error,
                     std::optional<double> amax = {}) {
  Values values;
  for (const Ref& ref : want) values.push_back(ref.value);
  const auto scale_at = [&](double side) {
    return ScaleFor(FormatOf(args), amax.value_or(LargestMagnitude(values)) * (1 + side * error));
  };
  const double scale = test.After(args.scale)[0];
  if (scale != scale_at(-1) && scale != scale_at(1) &&
      !(std::isnan(scale) && std::isnan(scale_at(0)))) {
    return test.Fail("the scale is wrong");
  }
  ExpectCodes(test, args.q, want, scale, error);
  ExpectCodes(test, ByRow(args.q_transposed), want, scale, error);
}

void VerifyAbsMax(OpTester& test, const AbsMaxArgs& args) {
  test.ExpectValues(args.amax, {LargestMagnitude(test.Before(args.x))});
}

void VerifyQuantize(OpTester& test, const QuantizeArgs& args) {
  std::optional<double> amax;
  if (IsGiven(args.amax)) amax = test.Before(args.amax)[0];
  ExpectQuantized(test, args, AsRefs(test.Before(args.x)), /*error=*/0, amax);
}

void VerifyForward(OpTester& test, const ForwardArgs& args) {
  ExpectQuantized(test, args, SwiGlu(test, args.gate_up, kAbsent).y, kRelativeError);
}

void VerifyBackward(OpTester& test, const BackwardArgs& args) {
  const SwiGlu want(test, args.gate_up, args.dy);
  ExpectQuantized(test, args, want.dgate_up, kRelativeError);
  ExpectCodes(test, ByRow(args.y_transposed), want.y, test.BeforeOr(args.y_scale, 1, 1)[0],
              kRelativeError);
}

Values Decoded(const OpTester& test, const Tensor& q, const Tensor& scale) {
  const Values magnitudes = Magnitudes(q.dtype);
  const double factor = test.Before(scale)[0];
  Values values = test.Before(q);
  for (double& value : values) {
    const int code = static_cast<int>(value);
    value = magnitudes.at(code % kSign) * (code < kSign ? factor : -factor);
  }
  return values;
}

void VerifyProduct(OpTester& test, const ProductArgs& args) {
  const Values a = Decoded(test, args.a, args.a_scale), b = Decoded(test, args.b, args.b_scale);
  const int64_t n = Width(args.out), k = Width(args.a);
  Refs out = AsRefs(test.BeforeOr(args.addend, Count(args.out), 0));
  for (int64_t i = 0; i < std::ssize(out); ++i) {
    for (int64_t p = 0; p < k; ++p) out[i] += a[i / n * k + p] * b[i % n * k + p];
  }
  test.ExpectClose(args.out, out);
}

const auto kAbsMax = OPERATOR(abs_max, VerifyAbsMax, INPUT(x), OUTPUT(amax));
const auto kQuantize = OPERATOR(fp8_quantize, VerifyQuantize, INPUT(x), INPUT(amax), INPUT(guess),
                                OUTPUT(q), OUTPUT(q_transposed), OUTPUT(scale));
const auto kForward = OPERATOR(fp8_swiglu_forward, VerifyForward, INPUT(gate_up), INPUT(guess),
                               OUTPUT(q), OUTPUT(q_transposed), OUTPUT(scale));
const auto kBackward =
    OPERATOR(fp8_swiglu_backward, VerifyBackward, INPUT(dy), INPUT(gate_up), INPUT(guess),
             INPUT(y_scale), OUTPUT(q), OUTPUT(q_transposed), OUTPUT(scale), OUTPUT(y_transposed));
const auto kProduct = OPERATOR(scaled_matmul, VerifyProduct, INPUT(a), INPUT(b), INPUT(a_scale),
                               INPUT(b_scale), INPUT(addend), OUTPUT(out), OPTION(fast_sums, 0));

void CheckAbsMax(OpTester& test, const Tensor& x) {
  AbsMaxArgs args = kAbsMax.Defaults();
  args.x = x;
  args.amax = test.Output(kF32, {});
  test.Check(kAbsMax(args));
}

Dtype DrawFormat(OpTester& test) { return test.random().OneOf({kE4M3, kE5M2}); }

// The likely scales of these tests' data, and what no scale can be.
Tensor DrawDelayedScale(OpTester& test) {
  if (!test.Gives()) return kAbsent;
  return test.Input(kF32, {}, {test.random().OneOf({0x1p-12, 0x1p-7, 0x1p-6, 0.0, -3.0, kNan})});
}

template <class Args>
Args WithResult(OpTester& test, Args args, Dtype format, int64_t rows, int64_t width) {
  if (test.Gives()) args.q_transposed = test.Output(format, {width, rows});
  if (!IsGiven(args.q_transposed) || test.Gives()) args.q = test.Output(format, {rows, width});
  args.scale = IsGiven(args.guess) ? test.OutputOver({args.guess}) : test.Output(kF32, {});
  return args;
}

QuantizeArgs Quantize(OpTester& test, const Tensor& x, Dtype format,
                      std::optional<double> amax = {}) {
  QuantizeArgs args = kQuantize.Defaults();
  args.x = x;
  if (amax) args.amax = test.Input(kF32, {}, {*amax});
  if (!amax) args.guess = DrawDelayedScale(test);
  return WithResult(test, args, format, x.shape[0], x.shape[1]);
}

ForwardArgs DrawForward(OpTester& test, Dtype dtype, int64_t rows, int64_t width) {
  ForwardArgs args = kForward.Defaults();
  args.gate_up = test.Normal(dtype, {rows, 2 * width});
  args.guess = DrawDelayedScale(test);
  return WithResult(test, args, DrawFormat(test), rows, width);
}

BackwardArgs DrawBackward(OpTester& test, Dtype dtype, int64_t rows, int64_t width) {
  BackwardArgs args = kBackward.Defaults();
  args.gate_up = test.Normal(dtype, {rows, 2 * width});
  args.dy = test.Normal(dtype, {rows, width});
  args.guess = DrawDelayedScale(test);
  if (test.Gives()) {
    args.y_scale = test.Input(kF32, {}, {test.random().OneOf({0x1p-5, 0.003})});
    args.y_transposed = test.Output(DrawFormat(test), {width, rows});
  }
  return WithResult(test, args, DrawFormat(test), rows, 2 * width);
}

void ExerciseFp8(OpTester& test, Dtype dtype, const Shape& shape) {
  CheckAbsMax(test, test.Normal(dtype, shape));
  const Tensor x = test.Normal(dtype, {Count(Leading(shape)), shape.back()});
  test.Check(kQuantize(Quantize(test, x, DrawFormat(test), test.random().OneOf({0.7, 9.0}))));
  test.Check(kQuantize(Quantize(test, x, DrawFormat(test))));
}

void ExerciseFp8SwiGlu(OpTester& test, Dtype dtype, const Shape& shape) {
  test.Check(kForward(DrawForward(test, dtype, Count(Leading(shape)), shape.back())));
  test.Release();
  test.Check(kBackward(DrawBackward(test, dtype, Count(Leading(shape)), shape.back())));
}

TEST_OPERATOR(Fp8, ExerciseFp8, 2048);
TEST_OPERATOR(Fp8SwiGlu, ExerciseFp8SwiGlu, 2048);

// Each delayed scale is a factor times the right scale.
template <class Operator, class Args>
void ExpectScaleIsOnlyAHint(OpTester& test, const Operator& op, Args args,
                            const Values& factors = {1, 2, 0.5, 0, kNan}) {
  args.guess = kAbsent;
  test.Check(op(args));
  const Tensors outputs = op(args).Outputs();
  const auto want = test.Bits(outputs);
  const double right = test.After(args.scale)[0];
  args.guess = args.scale;
  for (const double factor : factors) {
    for (const Tensor& output : outputs) test.Write(output, {1});
    test.Write(args.guess, {right * factor});
    ASSERT_EQ(test.Try(op(args)), STEPFUSE_OK);
    EXPECT_TRUE(test.Bits(outputs) == want) << "from " << factor << " times the scale";
  }
}

// Whole and partial tiles, with packets and without.
TEST_P(Fp8, TakesAnyDelayedScale) {
  uint64_t seed = 0;
  for (const auto& [rows, width] : {std::pair(144, 72), {128, 128}, {131, 67}}) {
    OpTester test = MakeTester({.seed = ++seed});
    const Dtype dtype = kFloatDtypes[seed % 3];
    const Tensor x = test.Normal(dtype, {rows, width});
    ExpectScaleIsOnlyAHint(test, kQuantize, Quantize(test, x, DrawFormat(test)));
    ExpectScaleIsOnlyAHint(test, kForward, DrawForward(test, dtype, rows, width));
    ExpectScaleIsOnlyAHint(test, kBackward, DrawBackward(test, dtype, rows, width));
  }
}

// More tiles than a GPU runs at once, with little in each, so that every block takes several.
TEST_P(Fp8, TakesSeveralTilesInEachBlock) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has no tiles";
  OpTester test = MakeTester();
  const Tensor x = test.Normal(kBF16, {1, int64_t{64} * 1100});
  ExpectScaleIsOnlyAHint(test, kQuantize, Quantize(test, x, kE4M3), {1});
}

TEST_P(Fp8, TakesLargeMatrices) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all sizes";
  OpTester test = MakeTester();
  const Tensor x = test.Normal(kBF16, {2064, 4104});
  ExpectScaleIsOnlyAHint(test, kQuantize, Quantize(test, x, kE4M3), {1});
  test.Release();
  ExpectScaleIsOnlyAHint(test, kForward, DrawForward(test, kBF16, 1552, 3080), {1});
  test.Release();
  ExpectScaleIsOnlyAHint(test, kBackward, DrawBackward(test, kBF16, 1040, 2056), {1});
}

TEST_P(Fp8, RefusesADelayedScaleBesideAMaximum) {
  OpTester test = MakeTester();
  const QuantizeArgs args = Quantize(test, test.Normal(kBF16, {4, 16}), kE4M3, 1);
  EXPECT_INVALID(test, kQuantize, args, guess, test.Input(kF32, {}, {1}));
}

TEST_P(Fp8SwiGlu, RefusesAResultWithoutItsScaleAndAnOddWidth) {
  OpTester test = MakeTester();
  const BackwardArgs backward = DrawBackward(test, kBF16, 4, 16);
  EXPECT_INVALID(test, kBackward, backward, y_scale, kAbsent);
  EXPECT_INVALID(test, kBackward, backward, gate_up, test.Normal(kBF16, {4, 33}));
}

TEST_P(Fp8, RoundsEveryTieAndItsNeighbours) {
  for (const Dtype format : {kE4M3, kE5M2}) {
    const Values magnitudes = Magnitudes(format);
    Values x{kInfinity, -kInfinity, kNan, -0.0, 1e30, 1e-40};
    for (size_t code = 1; code < magnitudes.size(); ++code) {
      const double tie = (magnitudes[code - 1] + magnitudes[code]) / 2;
      x.insert(x.end(), {magnitudes[code], tie, -tie, tie * (1 + 0x1p-22), tie * (1 - 0x1p-22)});
    }
    OpTester test = MakeTester();
    test.AllowNan();
    test.Check(
        kQuantize(Quantize(test, test.Input(kF32, {72, 136}, x), format, magnitudes.back())));
  }
}

TEST_P(Fp8, ChoosesAScaleForAnyMaximum) {
  for (const double amax :
       {0.0, 1e-44, 448 - 0x1p-15, 448.0, 448 + 0x1p-15, 57344.0, 3e38, kInfinity, kNan}) {
    for (const Dtype format : {kE4M3, kE5M2}) {
      OpTester test = MakeTester();
      test.AllowNan();
      const Tensor x = test.Input(kF32, {2, 2}, {0, amax});
      CheckAbsMax(test, x);
      test.Check(kQuantize(Quantize(test, x, format, amax)));
      test.Check(kQuantize(Quantize(test, x, format)));
    }
  }
}

// Small whole numbers, whose sums even a tensor core's few bits hold.
Tensor DrawFactor(OpTester& test, Dtype format, const Shape& shape) {
  const Values magnitudes = Magnitudes(format);
  Values codes = test.random().Integers(Count(shape), -4, 4);
  for (double& value : codes) value = NearestCode(magnitudes, value);
  return test.Input(format, shape, codes);
}

ProductArgs DrawProduct(OpTester& test, Dtype dtype, int64_t m, int64_t n, int64_t k) {
  ProductArgs args = kProduct.Defaults();
  args.a = DrawFactor(test, DrawFormat(test), {m, k});
  args.b = DrawFactor(test, args.a.dtype == kE5M2 ? kE4M3 : DrawFormat(test), {n, k});
  args.a_scale = test.Input(kF32, {}, {0.3});
  args.b_scale = test.Input(kF32, {}, {0.125});
  args.fast_sums = test.random().Chance();
  if (test.Gives(0.5)) args.addend = test.Normal(dtype, {m, n});
  args.out = args.addend.dtype != 0 ? test.OutputOver({args.addend}) : test.Output(dtype, {m, n});
  return args;
}

TEST_P(Fp8, MultipliesAndScales) {
  uint64_t seed = 0;
  for (const Dtype dtype : kFloatDtypes) {
    for (const Shape& size : {Shape{1, 16, 16}, {7, 48, 32}, {130, 144, 256}, {0, 16, 16}}) {
      for (const auto placement : {Placement::kPacked, Placement::kPadded}) {
        OpTester test = MakeTester({.seed = ++seed, .all_tensors = false, .placement = placement});
        test.Check(kProduct(DrawProduct(test, dtype, size[0], size[1], size[2])));
      }
    }
  }
}

TEST_P(Fp8, AddsAProductInPlaceWithAnyWorkspaceAndExecution) {
  uint64_t seed = 0;
  for (const auto execution : {Execution::kRepeated, Execution::kGraph, Execution::kStalled}) {
    for (const double share : {0.0, 1.0}) {
      for (const Dtype dtype : {kF32, kBF16}) {
        OpTester test =
            MakeTester({.seed = ++seed, .workspace_share = share, .execution = execution});
        ProductArgs args = DrawProduct(test, dtype, 48, 64, 128);
        args.out = args.addend;
        test.Check(kProduct(args));
      }
    }
  }
}

TEST_P(Fp8, TakesScalesThatLieSideBySide) {
  for (const int64_t size : {16, 256}) {
    OpTester test = MakeTester();
    ProductArgs args = DrawProduct(test, kBF16, size, size, size);
    const Tensor scales = test.Input(kF32, {4}, {7, 0.5, 3, 7});
    args.a_scale = Slice(scales, 0, 1, 1);
    args.b_scale = Slice(scales, 0, 2, 1);
    test.Check(kProduct(args));
  }
}

TEST_P(Fp8, RefusesProductsThatTensorCoresCannotMake) {
  OpTester test = MakeTester();
  ProductArgs args = DrawProduct(test, kBF16, 4, 32, 32);
  args.a = WithDtype(args.a, kE5M2);
  args.b = WithDtype(args.b, kE4M3);
  EXPECT_UNSUPPORTED(test, kProduct, args, b, WithDtype(args.b, kE5M2));
  EXPECT_UNSUPPORTED(test, kProduct, args, b, Slice(args.b, 0, 0, 24));
  EXPECT_UNSUPPORTED(test, kProduct, args, a, Slice(DrawFactor(test, kE4M3, {4, 48}), 1, 1, 32));
  EXPECT_INVALID(test, kProduct, args, a, WithDtype(args.a, kU8));
  EXPECT_INVALID(test, kProduct, args, b, Slice(args.b, 1, 0, 16));
  EXPECT_INVALID(test, kProduct, args, a_scale, kAbsent);
}

}  // namespace
}  // namespace stepfuse::test
