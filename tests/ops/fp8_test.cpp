#include "ops/activation_reference.h"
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
void ExpectCodes(Rig& rig, const Tensor& q, const Refs& want, double scale, double error) {
  if (!IsGiven(q)) return;
  const Values magnitudes = Magnitudes(q.dtype), got = rig.After(q);
  const auto in_order = [](int code) { return code < kSign ? code : kSign - 1 - code; };
  for (size_t i = 0; i < want.size(); ++i) {
    const auto code_at = [&](double side) {
      const double shift = error == 0 ? -0.0 : side * (error * want[i].size + 1e-30);
      return in_order(NearestCode(magnitudes, (want[i].value + shift) / scale));
    };
    const int code = in_order(static_cast<int>(got[i]));
    if (code < code_at(-1) || code > code_at(1)) {
      return rig.Fail("element " + std::to_string(i) + " has code " + std::to_string(got[i]) +
                      ", for " + std::to_string(want[i].value / scale));
    }
  }
}

Tensor ByRow(const Tensor& transposed) {
  return IsGiven(transposed) ? Transposed(transposed) : kAbsent;
}

template <class Args>
void ExpectQuantized(Rig& rig, const Args& args, const Refs& want, double error,
                     std::optional<double> amax = {}) {
  Values values;
  for (const Ref& ref : want) values.push_back(ref.value);
  const auto scale_at = [&](double side) {
    return ScaleFor(FormatOf(args), amax.value_or(LargestMagnitude(values)) * (1 + side * error));
  };
  const double scale = rig.After(args.scale)[0];
  if (scale != scale_at(-1) && scale != scale_at(1) &&
      !(std::isnan(scale) && std::isnan(scale_at(0)))) {
    return rig.Fail("the scale is wrong");
  }
  ExpectCodes(rig, args.q, want, scale, error);
  ExpectCodes(rig, ByRow(args.q_transposed), want, scale, error);
}

void VerifyAbsMax(Rig& rig, const AbsMaxArgs& args) {
  rig.ExpectValues(args.amax, {LargestMagnitude(rig.Before(args.x))});
}

void VerifyQuantize(Rig& rig, const QuantizeArgs& args) {
  std::optional<double> amax;
  if (IsGiven(args.amax)) amax = rig.Before(args.amax)[0];
  ExpectQuantized(rig, args, AsRefs(rig.Before(args.x)), /*error=*/0, amax);
}

struct SwiGlu {
  Refs y;
  Refs dgate_up;

  SwiGlu(const Rig& rig, const Tensor& gate_up, const Tensor& upstream) {
    const int64_t width = Width(gate_up) / 2;
    const Values inputs = rig.Before(gate_up), dy = rig.BeforeOr(upstream, Count(gate_up) / 2, 0);
    dgate_up.resize(inputs.size());
    for (int64_t i = 0; i < std::ssize(dy); ++i) {
      const int64_t gate = i + i / width * width, up = gate + width;
      const auto [value, slope] = ValueAndSlope(STEPFUSE_ACTIVATION_SILU, inputs[gate]);
      y.push_back(value * inputs[up]);
      dgate_up[gate] = slope * inputs[up] * dy[i];
      dgate_up[up] = value * dy[i];
    }
  }
};

void VerifyForward(Rig& rig, const ForwardArgs& args) {
  ExpectQuantized(rig, args, SwiGlu(rig, args.gate_up, kAbsent).y, kRelativeError);
}

void VerifyBackward(Rig& rig, const BackwardArgs& args) {
  const SwiGlu want(rig, args.gate_up, args.dy);
  ExpectQuantized(rig, args, want.dgate_up, kRelativeError);
  ExpectCodes(rig, ByRow(args.y_transposed), want.y, rig.BeforeOr(args.y_scale, 1, 1)[0],
              kRelativeError);
}

Values Decoded(const Rig& rig, const Tensor& q, const Tensor& scale) {
  const Values magnitudes = Magnitudes(q.dtype);
  const double factor = rig.Before(scale)[0];
  Values values = rig.Before(q);
  for (double& value : values) {
    const int code = static_cast<int>(value);
    value = magnitudes.at(code % kSign) * (code < kSign ? factor : -factor);
  }
  return values;
}

void VerifyProduct(Rig& rig, const ProductArgs& args) {
  const Values a = Decoded(rig, args.a, args.a_scale), b = Decoded(rig, args.b, args.b_scale);
  const int64_t n = Width(args.out), k = Width(args.a);
  Refs out = AsRefs(rig.BeforeOr(args.addend, Count(args.out), 0));
  for (int64_t i = 0; i < std::ssize(out); ++i) {
    for (int64_t p = 0; p < k; ++p) out[i] += a[i / n * k + p] * b[i % n * k + p];
  }
  rig.ExpectClose(args.out, out);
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

void CheckAbsMax(Rig& rig, const Tensor& x) {
  AbsMaxArgs args = kAbsMax.Defaults();
  args.x = x;
  args.amax = rig.Output(kF32, {});
  rig.Check(kAbsMax(args));
}

Dtype DrawFormat(Rig& rig) { return rig.random().OneOf({kE4M3, kE5M2}); }

// The likely scales of these tests' data, and what no scale can be.
Tensor DrawGuess(Rig& rig) {
  if (!rig.Gives()) return kAbsent;
  return rig.Input(kF32, {}, {rig.random().OneOf({0x1p-12, 0x1p-7, 0x1p-6, 0.0, -3.0, kNan})});
}

template <class Args>
Args WithResult(Rig& rig, Args args, Dtype format, int64_t rows, int64_t width) {
  if (rig.Gives()) args.q_transposed = rig.Output(format, {width, rows});
  if (!IsGiven(args.q_transposed) || rig.Gives()) args.q = rig.Output(format, {rows, width});
  args.scale = IsGiven(args.guess) ? rig.OutputOver({args.guess}) : rig.Output(kF32, {});
  return args;
}

QuantizeArgs Quantize(Rig& rig, const Tensor& x, Dtype format, std::optional<double> amax = {}) {
  QuantizeArgs args = kQuantize.Defaults();
  args.x = x;
  if (amax) args.amax = rig.Input(kF32, {}, {*amax});
  if (!amax) args.guess = DrawGuess(rig);
  return WithResult(rig, args, format, x.shape[0], x.shape[1]);
}

ForwardArgs DrawForward(Rig& rig, Dtype dtype, int64_t rows, int64_t width) {
  ForwardArgs args = kForward.Defaults();
  args.gate_up = rig.Bell(dtype, {rows, 2 * width});
  args.guess = DrawGuess(rig);
  return WithResult(rig, args, DrawFormat(rig), rows, width);
}

BackwardArgs DrawBackward(Rig& rig, Dtype dtype, int64_t rows, int64_t width) {
  BackwardArgs args = kBackward.Defaults();
  args.gate_up = rig.Bell(dtype, {rows, 2 * width});
  args.dy = rig.Bell(dtype, {rows, width});
  args.guess = DrawGuess(rig);
  if (rig.Gives()) {
    args.y_scale = rig.Input(kF32, {}, {rig.random().OneOf({0x1p-5, 0.003})});
    args.y_transposed = rig.Output(DrawFormat(rig), {width, rows});
  }
  return WithResult(rig, args, DrawFormat(rig), rows, 2 * width);
}

void ExerciseFp8(Rig& rig, Dtype dtype, const Shape& shape) {
  CheckAbsMax(rig, rig.Bell(dtype, shape));
  const Tensor x = rig.Bell(dtype, {Count(Leading(shape)), shape.back()});
  rig.Check(kQuantize(Quantize(rig, x, DrawFormat(rig), rig.random().OneOf({0.7, 9.0}))));
  rig.Check(kQuantize(Quantize(rig, x, DrawFormat(rig))));
}

void ExerciseFp8SwiGlu(Rig& rig, Dtype dtype, const Shape& shape) {
  rig.Check(kForward(DrawForward(rig, dtype, Count(Leading(shape)), shape.back())));
  rig.Release();
  rig.Check(kBackward(DrawBackward(rig, dtype, Count(Leading(shape)), shape.back())));
}

TEST_OPERATOR(Fp8, ExerciseFp8, 2048);
TEST_OPERATOR(Fp8SwiGlu, ExerciseFp8SwiGlu, 2048);

// Each guess is a factor times the right scale.
template <class Operator, class Args>
void ExpectNoGuessChangesABit(Rig& rig, const Operator& op, Args args,
                              const Values& factors = {1, 2, 0.5, 0, kNan}) {
  args.guess = kAbsent;
  rig.Check(op(args));
  const Tensors outputs = op(args).Outputs();
  const auto want = rig.Bits(outputs);
  const double right = rig.After(args.scale)[0];
  args.guess = args.scale;
  for (const double factor : factors) {
    for (const Tensor& output : outputs) rig.Write(output, {1});
    rig.Write(args.guess, {right * factor});
    ASSERT_EQ(rig.Try(op(args)), STEPFUSE_OK);
    EXPECT_TRUE(rig.Bits(outputs) == want) << "from " << factor << " times the scale";
  }
}

// Whole and partial tiles, with packets and without.
TEST_P(Fp8, TakesAnyGuess) {
  uint64_t seed = 0;
  for (const auto& [rows, width] : {std::pair(144, 72), {128, 128}, {131, 67}}) {
    Rig rig = MakeRig({.seed = ++seed});
    const Dtype dtype = kFloatDtypes[seed % 3];
    const Tensor x = rig.Bell(dtype, {rows, width});
    ExpectNoGuessChangesABit(rig, kQuantize, Quantize(rig, x, DrawFormat(rig)));
    ExpectNoGuessChangesABit(rig, kForward, DrawForward(rig, dtype, rows, width));
    ExpectNoGuessChangesABit(rig, kBackward, DrawBackward(rig, dtype, rows, width));
  }
}

// More tiles than a GPU runs at once, with little in each, so that every block takes several.
TEST_P(Fp8, TakesSeveralTilesInEachBlock) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has no tiles";
  Rig rig = MakeRig();
  const Tensor x = rig.Bell(kBF16, {1, int64_t{64} * 1100});
  ExpectNoGuessChangesABit(rig, kQuantize, Quantize(rig, x, kE4M3), {1});
}

TEST_P(Fp8, TakesLargeMatrices) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all sizes";
  Rig rig = MakeRig();
  const Tensor x = rig.Bell(kBF16, {2064, 4104});
  ExpectNoGuessChangesABit(rig, kQuantize, Quantize(rig, x, kE4M3), {1});
  rig.Release();
  ExpectNoGuessChangesABit(rig, kForward, DrawForward(rig, kBF16, 1552, 3080), {1});
  rig.Release();
  ExpectNoGuessChangesABit(rig, kBackward, DrawBackward(rig, kBF16, 1040, 2056), {1});
}

TEST_P(Fp8, RefusesAGuessBesideAMaximum) {
  Rig rig = MakeRig();
  const QuantizeArgs args = Quantize(rig, rig.Bell(kBF16, {4, 16}), kE4M3, 1);
  EXPECT_INVALID(rig, kQuantize, args, guess, rig.Input(kF32, {}, {1}));
}

TEST_P(Fp8SwiGlu, RefusesAResultWithoutItsScaleAndAnOddWidth) {
  Rig rig = MakeRig();
  const BackwardArgs backward = DrawBackward(rig, kBF16, 4, 16);
  EXPECT_INVALID(rig, kBackward, backward, y_scale, kAbsent);
  EXPECT_INVALID(rig, kBackward, backward, gate_up, rig.Bell(kBF16, {4, 33}));
}

TEST_P(Fp8, RoundsEveryTieAndItsNeighbours) {
  for (const Dtype format : {kE4M3, kE5M2}) {
    const Values magnitudes = Magnitudes(format);
    Values x{kInfinity, -kInfinity, kNan, -0.0, 1e30, 1e-40};
    for (size_t code = 1; code < magnitudes.size(); ++code) {
      const double tie = (magnitudes[code - 1] + magnitudes[code]) / 2;
      x.insert(x.end(), {magnitudes[code], tie, -tie, tie * (1 + 0x1p-22), tie * (1 - 0x1p-22)});
    }
    Rig rig = MakeRig();
    rig.AllowNan();
    rig.Check(kQuantize(Quantize(rig, rig.Input(kF32, {72, 136}, x), format, magnitudes.back())));
  }
}

TEST_P(Fp8, ChoosesAScaleForAnyMaximum) {
  for (const double amax :
       {0.0, 1e-44, 448 - 0x1p-15, 448.0, 448 + 0x1p-15, 57344.0, 3e38, kInfinity, kNan}) {
    for (const Dtype format : {kE4M3, kE5M2}) {
      Rig rig = MakeRig();
      rig.AllowNan();
      const Tensor x = rig.Input(kF32, {2, 2}, {0, amax});
      CheckAbsMax(rig, x);
      rig.Check(kQuantize(Quantize(rig, x, format, amax)));
      rig.Check(kQuantize(Quantize(rig, x, format)));
    }
  }
}

// Small whole numbers, whose sums even a tensor core's few bits hold.
Tensor DrawFactor(Rig& rig, Dtype format, const Shape& shape) {
  const Values magnitudes = Magnitudes(format);
  Values codes = rig.random().Integers(Count(shape), -4, 4);
  for (double& value : codes) value = NearestCode(magnitudes, value);
  return rig.Input(format, shape, codes);
}

ProductArgs DrawProduct(Rig& rig, Dtype dtype, int64_t m, int64_t n, int64_t k) {
  ProductArgs args = kProduct.Defaults();
  args.a = DrawFactor(rig, DrawFormat(rig), {m, k});
  args.b = DrawFactor(rig, args.a.dtype == kE5M2 ? kE4M3 : DrawFormat(rig), {n, k});
  args.a_scale = rig.Input(kF32, {}, {0.3});
  args.b_scale = rig.Input(kF32, {}, {0.125});
  args.fast_sums = rig.random().Chance();
  if (rig.Gives(0.5)) args.addend = rig.Bell(dtype, {m, n});
  args.out = args.addend.dtype != 0 ? rig.OutputOver({args.addend}) : rig.Output(dtype, {m, n});
  return args;
}

TEST_P(Fp8, MultipliesAndScales) {
  uint64_t seed = 0;
  for (const Dtype dtype : kFloatDtypes) {
    for (const Shape& size : {Shape{1, 16, 16}, {7, 48, 32}, {130, 144, 256}, {0, 16, 16}}) {
      for (const auto placement : {Placement::kPacked, Placement::kPadded}) {
        Rig rig = MakeRig({.seed = ++seed, .all_tensors = false, .placement = placement});
        rig.Check(kProduct(DrawProduct(rig, dtype, size[0], size[1], size[2])));
      }
    }
  }
}

TEST_P(Fp8, AddsAProductInPlaceWithAnyWorkspaceAndExecution) {
  uint64_t seed = 0;
  for (const auto execution : {Execution::kRepeated, Execution::kGraph, Execution::kStalled}) {
    for (const double share : {0.0, 1.0}) {
      for (const Dtype dtype : {kF32, kBF16}) {
        Rig rig = MakeRig({.seed = ++seed, .workspace_share = share, .execution = execution});
        ProductArgs args = DrawProduct(rig, dtype, 48, 64, 128);
        args.out = args.addend;
        rig.Check(kProduct(args));
      }
    }
  }
}

TEST_P(Fp8, TakesScalesThatLieSideBySide) {
  for (const int64_t size : {16, 256}) {
    Rig rig = MakeRig();
    ProductArgs args = DrawProduct(rig, kBF16, size, size, size);
    const Tensor scales = rig.Input(kF32, {4}, {7, 0.5, 3, 7});
    args.a_scale = Slice(scales, 0, 1, 1);
    args.b_scale = Slice(scales, 0, 2, 1);
    rig.Check(kProduct(args));
  }
}

TEST_P(Fp8, RefusesProductsThatTensorCoresCannotMake) {
  Rig rig = MakeRig();
  ProductArgs args = DrawProduct(rig, kBF16, 4, 32, 32);
  args.a = WithDtype(args.a, kE5M2);
  args.b = WithDtype(args.b, kE4M3);
  EXPECT_UNSUPPORTED(rig, kProduct, args, b, WithDtype(args.b, kE5M2));
  EXPECT_UNSUPPORTED(rig, kProduct, args, b, Slice(args.b, 0, 0, 24));
  EXPECT_UNSUPPORTED(rig, kProduct, args, a, Slice(DrawFactor(rig, kE4M3, {4, 48}), 1, 1, 32));
  EXPECT_INVALID(rig, kProduct, args, a, WithDtype(args.a, kU8));
  EXPECT_INVALID(rig, kProduct, args, b, Slice(args.b, 1, 0, 16));
  EXPECT_INVALID(rig, kProduct, args, a_scale, kAbsent);
}

}  // namespace
}  // namespace stepfuse::test
