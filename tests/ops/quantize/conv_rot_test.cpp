// ConvRot256 quantisation and its inverse. Every check is bit for bit.
#include <sstream>

#include "support/suite.h"

namespace stepfuse::test {
namespace {

using QuantizeArgs = stepfuse_conv_rot_quantize_args;
using DequantizeArgs = stepfuse_conv_rot_dequantize_args;

constexpr int64_t kRunWidth = 256;

// The reference follows quantize.h step by step, so unlike the others it is in fp32.
void RotateRuns(std::vector<float>& v) {
  for (const size_t s : {1, 4, 16, 64}) {
    for (size_t first = 0; first < v.size(); first += 4 * s) {
      for (size_t i = first; i < first + s; ++i) {
        const float a = v[i], b = v[i + s], c = v[i + 2 * s], d = v[i + 3 * s];
        v[i] = 0.5F * (((a + b) + c) - d);
        v[i + s] = 0.5F * (((a + b) - c) + d);
        v[i + 2 * s] = 0.5F * (((a - b) + c) + d);
        v[i + 3 * s] = 0.5F * (((-a + b) + c) + d);
      }
    }
  }
}

double LargestFinite(Dtype dtype) { return Decode(dtype, Encode(dtype, kInfinity) - 1); }

struct Quantized {
  Values q;
  Values scales;
};

Quantized QuantizeRows(Dtype dtype, const Values& x, int64_t rows) {
  Quantized result;
  result.q.reserve(x.size());
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t width = std::ssize(x) / rows;
    std::vector<float> v(x.begin() + row * width, x.begin() + (row + 1) * width);
    RotateRuns(v);
    float amax = 0;
    for (const float value : v) {
      if (std::abs(value) > amax) amax = std::abs(value);
    }
    const float scale =
        std::max(std::min<float>(amax, LargestFinite(dtype)) * (1.0F / 127), 1e-30F);
    result.scales.push_back(scale);
    const double divisor = Round(dtype, scale);
    for (const float value : v) {
      // float64 has over twice the digits of any T, so rounding its quotient again does no harm.
      const double quotient = Round(dtype, Round(dtype, value) / divisor);
      result.q.push_back(std::isnan(quotient) ? -128
                                              : std::clamp(std::rint(quotient), -128.0, 127.0));
    }
  }
  return result;
}

// The bits of each element, in the low bytes.
std::vector<uint32_t> DequantizeRows(Dtype dtype, const Quantized& quantized) {
  const uint32_t nan = dtype == kF32 ? 0x7fffffff : 0x7fff;
  std::vector<uint32_t> bits;
  bits.reserve(quantized.q.size());
  for (size_t row = 0; row < quantized.scales.size(); ++row) {
    std::vector<float> v(quantized.q.size() / quantized.scales.size());
    for (size_t j = 0; j < v.size(); ++j) {
      v[j] = static_cast<float>(quantized.q[row * v.size() + j] * quantized.scales[row]);
    }
    RotateRuns(v);
    for (const float value : v) bits.push_back(std::isnan(value) ? nan : Encode(dtype, value));
  }
  return bits;
}

void VerifyQuantize(OpTester& test, const QuantizeArgs& args) {
  const Quantized want = QuantizeRows(args.x.dtype, test.Before(args.x), Count(args.scale));
  test.ExpectValues(args.q, want.q);
  // ExpectValues would allow 1e-30, which is the least scale.
  const Values scales = test.After(args.scale);
  const size_t row =
      std::mismatch(scales.begin(), scales.end(), want.scales.begin()).first - scales.begin();
  if (row == scales.size()) return;
  std::ostringstream text;
  text << std::hexfloat << "scale " << row << " is " << scales[row] << ", want "
       << want.scales[row];
  test.Fail(text.str());
}

void VerifyDequantize(OpTester& test, const DequantizeArgs& args) {
  const std::vector<uint32_t> want =
      DequantizeRows(args.x.dtype, {test.Before(args.q), test.Before(args.scale)});
  const Bytes got = test.Bits(args.x);
  const int64_t size = SizeOf(args.x.dtype);
  for (size_t i = 0; i < want.size(); ++i) {
    uint32_t bits = 0;
    std::memcpy(&bits, &got[i * size], size);
    if (bits == want[i]) continue;
    std::ostringstream text;
    text << std::hex << "x" << DescribeIndex(args.x, i) << " is 0x" << bits << ", want 0x"
         << want[i];
    return test.Fail(text.str());
  }
}

const auto kQuantize =
    OPERATOR(conv_rot_quantize, VerifyQuantize, INPUT(x), OUTPUT(q), OUTPUT(scale));

const auto kDequantize =
    OPERATOR(conv_rot_dequantize, VerifyDequantize, INPUT(q), INPUT(scale), OUTPUT(x));

QuantizeArgs Quantize(OpTester& test, const Tensor& x) {
  QuantizeArgs args = kQuantize.Defaults();
  args.x = x;
  args.q = test.Output(kI8, ShapeOf(x));
  args.scale = test.Output(kF32, Leading(ShapeOf(x)), Layout::kSpaced);
  return args;
}

DequantizeArgs Dequantize(OpTester& test, const Tensor& q, const Tensor& scale, Dtype dtype) {
  DequantizeArgs args = kDequantize.Defaults();
  args.q = q;
  args.scale = scale;
  args.x = test.Output(dtype, ShapeOf(q));
  return args;
}

void CheckBothDirections(OpTester& test, const Tensor& x) {
  const QuantizeArgs args = Quantize(test, x);
  test.Check(kQuantize(args));
  test.Check(kDequantize(Dequantize(test, args.q, args.scale, x.dtype)));
}

Tensor InputRows(OpTester& test, Dtype dtype, int64_t width, const Values& values) {
  return test.Input(dtype, {std::ssize(values) / width, width}, values);
}

void Append(Values& values, const Values& more) {
  values.insert(values.end(), more.begin(), more.end());
}

// Of any bits, NaNs with payloads among them.
Tensor RandomBits(OpTester& test, Dtype dtype, const Shape& shape) {
  const int64_t bytes = Count(shape) * SizeOf(dtype);
  return DenseView(test.Input(kU8, {bytes}, test.random().Integers(bytes, 0, 255)).data, dtype,
                   shape);
}

// The width is raised to a multiple of 256. So as not to multiply the work by as much, the CPU,
// which has one method for any number of rows, gets fewer of the very many.
void ExerciseConvRot(OpTester& test, Dtype dtype, const Shape& shape) {
  Shape sizes = WithWidth(shape, (shape.back() + kRunWidth - 1) / kRunWidth * kRunWidth);
  if (sizes.size() > 1 && test.device().backend() == Backend::kCpu) {
    sizes[0] = std::min<int64_t>(sizes[0], 1000);
  }
  const Tensor x = test.Normal(dtype, sizes, 0, test.random().OneOf({0.01, 1.0, 20.0}));
  CheckBothDirections(test, test.Shares(0.1) ? FirstRowRepeated(x) : x);
}

TEST_OPERATOR(ConvRot, ExerciseConvRot, 8192);

// Those of real models, and both sides of what a block keeps in registers.
constexpr int64_t kWidths[] = {256, 512, 768, 5376, 7168, 16384, 16640, 65792};
// On a GPU one extreme row sends its whole block down a slower path. A row of this width has a
// block to itself, so that its neighbours still test the fast one.
constexpr int64_t kWidthOfABlock = 33 * kRunWidth;

TEST_P(ConvRot, TakesEachWidthInEachPlacement) {
  uint64_t seed = 0;
  for (const int64_t width : kWidths) {
    for (const auto placement : {Placement::kPacked, Placement::kPadded, Placement::kScattered}) {
      for (const Dtype dtype : kFloatDtypes) {
        OpTester test = MakeTester({.seed = ++seed, .placement = placement});
        const int64_t rows = width < 1024 ? test.random().OneOf({1, 7, 9, 33}) : 2;
        CheckBothDirections(test, test.Normal(dtype, {rows, width}));
      }
    }
  }
}

TEST_P(ConvRot, TakesRowsOfNoColumns) {
  OpTester test = MakeTester();
  CheckBothDirections(test, test.Normal(kBF16, {3, 0}));
}

TEST_P(ConvRot, FindsTheHighestValueInAnyRun) {
  for (const int64_t width : {768, 5376, 16640}) {
    OpTester test = MakeTester();
    const int64_t runs = width / kRunWidth;
    Values x = test.random().Normal(runs * width, 0, 1);
    for (int64_t row = 0; row < runs; ++row) {
      for (int64_t j = 0; j < kRunWidth; ++j) x[row * width + row * kRunWidth + j] *= 3;
    }
    test.Check(kQuantize(Quantize(test, InputRows(test, kBF16, width, x))));
  }
}

TEST_P(ConvRot, TakesALargeBatchAtEachWidth) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all sizes";
  for (const Shape& shape : {Shape{9001, 768}, {2113, 5376}, {1201, 7168}, {301, 16640}}) {
    OpTester test = MakeTester();
    // A prime period keeps the rows different without drawing every element.
    CheckBothDirections(test, test.Input(kBF16, shape, test.random().Normal(100003, 0, 1)));
  }
}

// There are more rows than resident blocks, which change path from one of their rows to the next.
TEST_P(ConvRot, TakesOrdinaryAndSpecialRowsInTurn) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all rows";
  constexpr int64_t kRows = 900;
  OpTester test = MakeTester();
  Values x = test.random().Normal(kRows * kWidthOfABlock, 0, 1);
  for (int64_t row = 0; row < kRows; ++row) {
    if (test.random().Chance(0.3)) x[row * kWidthOfABlock + row] = kNan;
  }
  test.Check(kQuantize(Quantize(test, InputRows(test, kBF16, kWidthOfABlock, x))));
}

// From below the least denormal to beyond the largest finite value.
TEST_P(ConvRot, TakesRowsOfEveryExponent) {
  for (const Dtype dtype : kFloatDtypes) {
    const int64_t width = OnGpu() && dtype != kF32 ? kWidthOfABlock : 512;
    OpTester test = MakeTester();
    Values x;
    for (int exponent = std::ilogb(Ulp(dtype, 0)) - 2; exponent <= std::ilogb(LargestFinite(dtype));
         ++exponent) {
      Append(x, test.random().Normal(width, 0, std::ldexp(1, exponent)));
    }
    CheckBothDirections(test, InputRows(test, dtype, width, x));
  }
}

// Patterns to repeat. In the first stage, three times 0.4 of the largest value overflows, though
// half the final sum would not; 0.3 of it overflows only if the halving is left until later.
std::vector<Values> SpecialPatterns(Dtype dtype) {
  const double least = Ulp(dtype, 0), most = LargestFinite(dtype);
  return {{0.0},
          {-0.0},
          {0.0, -0.0, -0.0},
          {least},
          {least, 0, -3 * least},
          {0.3 * most},
          {0.4 * most},
          {most, -most, 1},
          {most, 0, 0, 0},
          {kNan},
          {kInfinity},
          {1, -kInfinity, 2},
          {kInfinity, 0, -kInfinity}};
}

// Each pattern fills a row, then one run of an ordinary row, then one element. Where rows share
// a block, every second one is ordinary.
TEST_P(ConvRot, KeepsSpecialValuesWithinTheirRows) {
  for (const Dtype dtype : kFloatDtypes) {
    for (const int64_t width : Shape{256, 1280, kWidthOfABlock, 16640}) {
      OpTester test = MakeTester();
      Values x;
      for (const Values& pattern : SpecialPatterns(dtype)) {
        for (const int64_t length : {width, kRunWidth, int64_t{1}}) {
          const int64_t first =
              std::ssize(x) + length * test.random().Between(0, width / length - 1);
          Append(x, test.random().Normal((width < kWidthOfABlock ? 2 : 1) * width, 0, 1));
          for (int64_t j = 0; j < length; ++j) x[first + j] = pattern[j % pattern.size()];
        }
      }
      CheckBothDirections(test, InputRows(test, dtype, width, x));
    }
  }
}

TEST_P(ConvRot, TakesRandomBits) {
  for (const Dtype dtype : kFloatDtypes) {
    for (const int64_t width : kWidths) {
      OpTester test = MakeTester({.seed = static_cast<uint64_t>(width)});
      const Shape shape = {1 + 40000 / width, width};
      test.Check(kQuantize(Quantize(test, RandomBits(test, dtype, shape))));
      const Tensor q = RandomBits(test, kI8, shape);
      test.Check(kDequantize(Dequantize(test, q, RandomBits(test, kF32, {shape[0]}), dtype)));
    }
  }
}

TEST_P(ConvRot, QuantizesARowOfZerosAsDocumented) {
  for (const Dtype dtype : kFloatDtypes) {
    OpTester test = MakeTester();
    const QuantizeArgs args = Quantize(test, test.Input(dtype, {1, 512}, {0}));
    test.Check(kQuantize(args));
    test.ExpectValues(args.q, {dtype == kF16 ? -128.0 : 0.0});
    EXPECT_EQ(test.After(args.scale)[0], 1e-30F);
  }
}

// A constant run is its own rotation, and one of 127 makes the scale 1.
TEST_P(ConvRot, RoundsTiesToEven) {
  Values x, q;
  for (int below = -127; below < 127; ++below) {
    x.insert(x.end(), kRunWidth, 127);
    q.insert(q.end(), kRunWidth, 127);
    x.insert(x.end(), kRunWidth, below + 0.5);
    q.insert(q.end(), kRunWidth, below % 2 == 0 ? below : below + 1);
  }
  for (const Dtype dtype : kFloatDtypes) {
    OpTester test = MakeTester();
    const QuantizeArgs args = Quantize(test, InputRows(test, dtype, 2 * kRunWidth, x));
    test.Check(kQuantize(args));
    test.ExpectValues(args.q, q);
  }
}

// Some scales round down so far that the quotient rounds to -127.5.
TEST_P(ConvRot, ReachesMinus128InBf16) {
  Values x;
  for (int mantissa = 128; mantissa < 256; ++mantissa) x.insert(x.end(), kRunWidth, -mantissa);
  OpTester test = MakeTester();
  const QuantizeArgs args = Quantize(test, InputRows(test, kBF16, kRunWidth, x));
  test.Check(kQuantize(args));
  const Values q = test.After(args.q);
  EXPECT_EQ(*std::min_element(q.begin(), q.end()), -128);
}

// An approximate division has to agree with the exact one for all of these. A run that holds only
// 16 a and 16 b rotates to sums of a and b with either sign, which sets a scale or gives a value.
TEST_P(ConvRot, DividesALargeTableOfEveryBf16MantissaByEveryOther) {
  constexpr int64_t kValuesInRow = 16, kWidth = (1 + kValuesInRow) * kRunWidth;
  for (int binade = 0; binade < (OnGpu() ? 9 : 2); ++binade) {
    Values x, scales;
    const auto add_run = [&](double a, double b) {
      Append(x, {16 * a, 16 * b});
      x.resize(x.size() + kRunWidth - 2);
    };
    for (int scale = 128; scale < 256; ++scale) {
      const int amax = 127 * scale;
      for (int mantissa = 128; mantissa < 256; ++mantissa) {
        if (mantissa % kValuesInRow == 0) {
          add_run(amax - amax % 128, amax % 128);
          scales.push_back(scale);
        }
        double value = 128 * mantissa;
        while (value > amax) value /= 2;
        add_run(std::ldexp(value, -binade), 0);
      }
    }
    OpTester test = MakeTester();
    const QuantizeArgs args = Quantize(test, InputRows(test, kBF16, kWidth, x));
    test.Check(kQuantize(args));
    test.ExpectValues(args.scale, scales, 1e-4);
  }
}

TEST_P(ConvRot, DequantizesWithAnyScale) {
  Values scales = {0.0, -0.0, -1, -0.37, 0x1p-149, 1e-30, 3e38, kInfinity, -kInfinity, kNan};
  for (int exponent = -149; exponent < 128; ++exponent)
    scales.push_back(std::ldexp(1.37, exponent));
  for (const Dtype dtype : kFloatDtypes) {
    // A GPU's warp takes eight runs, of one row or of several.
    const Shape shape = {std::ssize(scales), (dtype == kF16 ? 1 : 8) * kRunWidth};
    OpTester test = MakeTester();
    const Tensor q = RandomBits(test, kI8, shape);
    const DequantizeArgs args = Dequantize(test, q, test.Input(kF32, {shape[0]}, scales), dtype);
    test.Check(kDequantize(args));
    for (const Values& pattern : {Values{0}, {-128}, {1, -1, 0}}) {
      test.Write(q, pattern);
      test.Check(kDequantize(args));
    }
  }
}

// H4 is all ones but for its antidiagonal, and an index's base-4 digits pick from the four factors.
TEST_P(ConvRot, RotatesByTheKroneckerPowerOfH4) {
  Values identity(kRunWidth * kRunWidth), signs(identity.size(), 1);
  for (int64_t i = 0; i < std::ssize(signs); ++i) {
    const int64_t row = i / kRunWidth, column = i % kRunWidth;
    identity[i] = row == column ? 1 : 0;
    for (const int64_t place : {1, 4, 16, 64}) {
      if (row / place % 4 + column / place % 4 == 3) signs[i] = -signs[i];
    }
  }
  OpTester test = MakeTester();
  const Tensor q = InputRows(test, kI8, kRunWidth, identity);
  const DequantizeArgs inverse = Dequantize(test, q, test.Input(kF32, {kRunWidth}, {16}), kF32);
  test.Check(kDequantize(inverse));
  test.ExpectValues(inverse.x, signs);

  // The matrix is its own inverse.
  const QuantizeArgs forward = Quantize(test, inverse.x);
  test.Check(kQuantize(forward));
  for (double& value : identity) value *= 127;
  test.ExpectValues(forward.q, identity);
}

// Rounding is off by at most half a step, and an orthogonal map keeps the size of that error.
TEST_P(ConvRot, ComesBackWithinHalfAStep) {
  constexpr int64_t kWidth = 5376;
  for (const Dtype dtype : kFloatDtypes) {
    OpTester test = MakeTester();
    const QuantizeArgs forward = Quantize(test, test.Normal(dtype, {kWidth}));
    const DequantizeArgs inverse = Dequantize(test, forward.q, forward.scale, dtype);
    test.Check(kQuantize(forward));
    test.Check(kDequantize(inverse));
    const Values x = test.After(forward.x), back = test.After(inverse.x);
    double squares = 0;
    for (int64_t i = 0; i < kWidth; ++i) squares += (back[i] - x[i]) * (back[i] - x[i]);
    EXPECT_LT(std::sqrt(squares / kWidth), test.After(forward.scale)[0] / 2);
  }
}

TEST_P(ConvRot, RefusesBadArguments) {
  OpTester test = MakeTester();
  const QuantizeArgs ragged = Quantize(test, test.Normal(kBF16, {2, 384}));
  test.ExpectRefused(kQuantize(ragged), STEPFUSE_INVALID_ARGUMENT, "256");
  test.ExpectRefused(kDequantize(Dequantize(test, ragged.q, ragged.scale, kBF16)),
                     STEPFUSE_INVALID_ARGUMENT, "256");

  const QuantizeArgs forward = Quantize(test, test.Normal(kBF16, {2, 256}));
  EXPECT_UNSUPPORTED(test, kQuantize, forward, x, Transposed(test.Normal(kBF16, {256, 2})));
  EXPECT_INVALID(test, kQuantize, forward, x, WithDtype(forward.x, kI8));
  EXPECT_INVALID(test, kQuantize, forward, q, kAbsent);
  EXPECT_INVALID(test, kQuantize, forward, q, WithDtype(forward.x, kI8));
  EXPECT_INVALID(test, kQuantize, forward, scale, kAbsent);
  EXPECT_INVALID(test, kQuantize, forward, scale, WithDtype(forward.scale, kBF16));

  const DequantizeArgs inverse = Dequantize(test, forward.q, forward.scale, kF16);
  EXPECT_INVALID(test, kDequantize, inverse, q, forward.x);
  EXPECT_INVALID(test, kDequantize, inverse, scale, kAbsent);
  EXPECT_INVALID(test, kDequantize, inverse, x, kAbsent);
  EXPECT_INVALID(test, kDequantize, inverse, x, WithDtype(inverse.x, kI8));
}

TEST_P(ConvRot, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  OpTester test = MakeTester({.batch_rows = 299600});
  CheckBothDirections(test, test.Normal(kBF16, {kTailRows, 7168}));
}

}  // namespace
}  // namespace stepfuse::test
