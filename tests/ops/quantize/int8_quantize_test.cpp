// What quantising to INT8 means, alone and fused. int8_shapes_test.cpp covers the kernels' paths.
#include "ops/quantize/int8_suite.h"

namespace stepfuse::test {
namespace {

void ExerciseQuantize(OpTester& test, Dtype dtype, const Shape& shape) {
  test.Check(DrawQuantize(test, dtype, ContractRows(test, shape), shape.back(), DrawWanted(test)));
}

void ExerciseFused(OpTester& test, Dtype dtype, const Shape& shape) {
  for (const Quantizer draw : {DrawRmsNorm, DrawSwiGluForward, DrawSwiGluBackward}) {
    test.Check(draw(test, dtype, ContractRows(test, shape), shape.back(), DrawWanted(test)));
    test.Release();
  }
}

TEST_INT8_OPERATOR(Int8Quantize, ExerciseQuantize, 512);
TEST_INT8_OPERATOR(Int8Fused, ExerciseFused, 64);

TEST_P(Int8Quantize, KeepsZerosZero) {
  for (const Dtype dtype : kFloatDtypes) {
    OpTester test = MakeTester();
    const auto args = QuantizeArgsFor(test, test.Input(dtype, {3, 40}, {0.0, -0.0}));
    test.Check(kInt8Quantize(args));
    test.ExpectValues(args.q, {0});
    test.ExpectValues(args.q_transposed, {0});
    EXPECT_FLOAT_EQ(test.After(args.scale)[2], kLeastInt8Scale);
    EXPECT_FLOAT_EQ(test.After(args.scale_transposed)[39], kLeastInt8Scale);
  }
}

TEST_P(Int8Quantize, TakesRowsOfNoColumns) {
  OpTester test = MakeTester();
  const auto args = QuantizeArgsFor(test, test.Normal(kBF16, {3, 0}));
  test.Check(kInt8Quantize(args));
  EXPECT_FLOAT_EQ(test.After(args.scale)[2], kLeastInt8Scale);
}

// A constant run is its own rotation, and one of 127 makes the scale 1.
TEST_P(Int8Quantize, RoundsToTheNearestInteger) {
  Values x, q;
  for (const double value : {127.0, -127.0, 0.375, 0.625, -0.375, -0.625, 31.375, -31.625}) {
    x.insert(x.end(), kRun, value);
    q.insert(q.end(), kRun, std::round(value));
  }
  OpTester test = MakeTester();
  const auto args = QuantizeArgsFor(test, test.Input(kBF16, {1, std::ssize(x)}, x), kOnlyRows);
  test.Check(kInt8Quantize(args));
  test.ExpectValues(args.q, q);
  test.ExpectValues(args.scale, {1});
}

// From below the least denormal to where only the rotation's sums still fit.
TEST_P(Int8Quantize, TakesRowsAndColumnsOfEveryExponent) {
  constexpr int64_t kLength = 24;
  for (const Dtype dtype : kFloatDtypes) {
    const int least = std::ilogb(Ulp(dtype, 0)) - 2, most = dtype == kF16 ? 14 : 122;
    OpTester test = MakeTester();
    const Tensor by_row = test.Output(dtype, {most - least + 1, kLength});
    const Tensor by_column = test.Output(dtype, {kLength, most - least + 1});
    for (int exponent = least; exponent <= most; ++exponent) {
      const Values line = test.random().Normal(kLength, 0, std::ldexp(1, exponent));
      test.Write(Slice(by_row, 0, exponent - least, 1), line);
      test.Write(Slice(by_column, 1, exponent - least, 1), line);
    }
    test.Check(kInt8Quantize(QuantizeArgsFor(test, by_row, kOnlyRows)));
    test.Check(kInt8Quantize(QuantizeArgsFor(test, by_column)));
  }
}

TEST_P(Int8Quantize, PutsAPowerOfTwoIntoTheScaleAlone) {
  OpTester test = MakeTester();
  const auto args = QuantizeArgsFor(test, test.Normal(kBF16, {1, 520}), kOnlyRows);
  test.Check(kInt8Quantize(args));
  const Values x = test.After(args.x), q = test.After(args.q);
  const double scale = test.After(args.scale)[0];
  for (const int exponent : {-99, -40, 60, 120}) {
    Values scaled = x;
    for (double& value : scaled) value = std::ldexp(value, exponent);
    test.Write(args.x, scaled);
    test.Check(kInt8Quantize(args));
    test.ExpectValues(args.q, q);
    EXPECT_EQ(test.After(args.scale)[0], std::ldexp(scale, exponent));
  }
}

TEST_P(Int8Quantize, GivesNanForARotationThatOverflows) {
  OpTester test = MakeTester();
  test.AllowNan();
  const Tensor x = test.Input(kBF16, {1, kRun}, {3e38, 3e38, 3e38, -3e38});
  const auto args = QuantizeArgsFor(test, x, kOnlyRows);
  test.Check(kInt8Quantize(args));
  test.ExpectValues(args.scale, {kNan});
}

// The reference also requires that every other row and column stays as it should be.
TEST_P(Int8Quantize, ShowsANanOrInfinityInAnyInput) {
  uint64_t seed = 0;
  for (const Quantizer draw : kQuantizers) {
    for (const auto& [rows, width] : {std::pair(3, 256), {260, 11}}) {
      OpTester test = MakeTester({.seed = ++seed});
      const Wanted wanted = rows < width ? kOnlyRows : Wanted{};
      CheckSpecialValuesAreShown(test, draw(test, kFloatDtypes[seed % 3], rows, width, wanted));
    }
  }
}

TEST_P(Int8Quantize, QuantizesColumnsAsTheRowsOfTheTranspose) {
  OpTester test = MakeTester();
  // Small integers, so that no sum depends on its order.
  const Values values = test.random().Integers(int64_t{600} * 40, -100, 100);
  const auto columns = QuantizeArgsFor(test, test.Input(kBF16, {600, 40}, values), kOnlyColumns);
  const Tensor transpose = test.Input(kBF16, {40, 600}, test.After(Transposed(columns.x)));
  const auto rows = QuantizeArgsFor(test, transpose, kOnlyRows);
  test.Check(kInt8Quantize(columns));
  test.Check(kInt8Quantize(rows));
  EXPECT_TRUE(test.Bits({rows.q, rows.scale}) ==
              test.Bits({columns.q_transposed, columns.scale_transposed}));
}

TEST_P(Int8Quantize, RefusesBadArguments) {
  OpTester test = MakeTester();
  const auto& op = kInt8Quantize;
  const auto args = QuantizeArgsFor(test, test.Normal(kBF16, {4, 48}));
  const Tensor misaligned = Slice(AlignedInt8(test, 4, kRun + 16), 1, 8, kRun);
  const Tensor badly_strided = Slice(AlignedInt8(test, 48, kRun + 8), 1, 0, kRun);
  EXPECT_REFUSAL(test, op, args, x, kAbsent, INVALID_ARGUMENT, MISSING, x);
  EXPECT_REFUSAL(test, op, args, x, test.Normal(kBF16, {2, 2, 48}), INVALID_ARGUMENT, SHAPE, x);
  EXPECT_REFUSAL(test, op, args, x, Transposed(test.Normal(kBF16, {48, 4})), UNSUPPORTED, LAYOUT,
                 x);
  EXPECT_REFUSAL(test, op, args, q, AlignedInt8(test, 4, 48), INVALID_ARGUMENT, SHAPE, q);
  EXPECT_REFUSAL(test, op, args, q, misaligned, UNSUPPORTED, LAYOUT, q);
  EXPECT_REFUSAL(test, op, args, q_transposed, badly_strided, UNSUPPORTED, LAYOUT, q_transposed);
  EXPECT_REFUSAL(test, op, args, q, kAbsent, INVALID_ARGUMENT, COMBINATION, scale);
  EXPECT_REFUSAL(test, op, args, scale, kAbsent, INVALID_ARGUMENT, COMBINATION, q);
  EXPECT_REFUSAL(test, op, args, scale_transposed, kAbsent, INVALID_ARGUMENT, COMBINATION,
                 q_transposed);
  EXPECT_REFUSAL(test, op, args, balance, WithDtype(args.balance, kBF16), INVALID_ARGUMENT, DTYPE,
                 balance);
}

TEST_P(Int8Fused, RefusesBadArguments) {
  OpTester test = MakeTester();
  const auto norm = kInt8RmsNorm.From(DrawRmsNorm(test, kBF16, 4, 48, {}));
  EXPECT_REFUSAL(test, kInt8RmsNorm, norm, weight, kAbsent, INVALID_ARGUMENT, MISSING, weight);
  EXPECT_REFUSAL(test, kInt8RmsNorm, norm, rstd, kAbsent, INVALID_ARGUMENT, MISSING, rstd);
  EXPECT_REFUSAL(test, kInt8RmsNorm, norm, eps, -1, INVALID_ARGUMENT, VALUE, eps);
  EXPECT_REFUSAL(test, kInt8RmsNorm, norm, rounding, 2, INVALID_ARGUMENT, VALUE, rounding);

  const auto& op = kInt8SwiGluBackward;
  const auto args = op.From(DrawSwiGluBackward(test, kBF16, 4, 48, {}));
  EXPECT_REFUSAL(test, op, args, gate_up, test.Normal(kBF16, {4, 97}), INVALID_ARGUMENT, SHAPE,
                 gate_up);
  EXPECT_REFUSAL(test, op, args, dy, WithDtype(args.dy, kF16), INVALID_ARGUMENT, DTYPE, dy);
  EXPECT_REFUSAL(test, op, args, y_scale, kAbsent, INVALID_ARGUMENT, COMBINATION, y_transposed);
}

// The header's promise for two ways to the same result, and that nearly all of q is the same.
void ExpectNearlyAlike(const OpTester& test, const Int8Operand& got, const OpTester& other,
                       const Int8Operand& want) {
  const Values q = test.After(got.q), other_q = other.After(want.q);
  const Values scale = test.After(got.scale), other_scale = other.After(want.scale);
  ASSERT_EQ(q.size(), other_q.size());
  size_t differing = 0;
  for (size_t i = 0; i < q.size(); ++i) {
    ASSERT_NEAR(q[i], other_q[i], 1) << "at " << i;
    if (q[i] != other_q[i]) ++differing;
  }
  EXPECT_LE(differing, q.size() / 500);
  for (size_t i = 0; i < scale.size(); ++i) ASSERT_NEAR(scale[i] / other_scale[i], 1, 0.01);
}

void ExpectNearlyAlike(const OpTester& test, const Call& call, const OpTester& other,
                       const Call& other_call) {
  SCOPED_TRACE(Describe(call));
  const auto got = kInt8Quantize.From(call), want = kInt8Quantize.From(other_call);
  ExpectNearlyAlike(test, {got.q, got.scale}, other, {want.q, want.scale});
  ExpectNearlyAlike(test, {got.q_transposed, got.scale_transposed}, other,
                    {want.q_transposed, want.scale_transposed});
}

TEST_P(Int8Quantize, QuantizesALargeMatrixAsTheCpuDoes) {
  if (!OnGpu()) GTEST_SKIP() << "this compares a GPU with the CPU";
  uint64_t seed = 0;
  for (const Quantizer draw : kQuantizers) {
    OpTester gpu = MakeTester({.seed = ++seed});
    OpTester cpu(Device::Shared(Backend::kCpu), gpu.conditions());
    const Call on_gpu = draw(gpu, kBF16, 1000, 1536, {}), on_cpu = draw(cpu, kBF16, 1000, 1536, {});
    gpu.Check(on_gpu);
    cpu.Check(on_cpu);
    ExpectNearlyAlike(gpu, on_gpu, cpu, on_cpu);
  }
}

// The operators that the fused ones stand for, with the fields used here. They have their own
// tests.
void NoVerifier(OpTester& /*test*/, const auto& /*args*/) {}
const auto kRmsNorm =
    OPERATOR(rms_norm_forward, NoVerifier, INPUT(x), INPUT(weight), OUTPUT(y), OUTPUT(rstd),
             OPTION(eps, 0), OPTION(weight_offset, 0), OPTION(rounding, 0));
const auto kSwiGluForward = OPERATOR(swiglu_forward, NoVerifier, INPUT(gate_up), OUTPUT(y));
const auto kSwiGluBackward =
    OPERATOR(swiglu_backward, NoVerifier, INPUT(dy), INPUT(gate_up), OUTPUT(dgate_up));

constexpr int64_t kRows = 130;
constexpr int64_t kWidth = 256;

// `unfused` leaves in `result` what `fused` quantises.
void ExpectComposition(OpTester& test, const Call& fused, const Call& unfused,
                       const Tensor& result) {
  const Call quantize = kInt8Quantize(QuantizeArgsFor(test, result));
  test.Check(fused);
  test.Check(unfused);
  test.Check(quantize);
  ExpectNearlyAlike(test, fused, test, quantize);
}

TEST_P(Int8Fused, IsRmsNormThenQuantize) {
  for (const auto rounding : {STEPFUSE_NORM_ROUND_ONCE, STEPFUSE_NORM_ROUND_LLAMA}) {
    OpTester test = MakeTester();
    auto fused = kInt8RmsNorm.From(DrawRmsNorm(test, kBF16, kRows, kWidth, {}));
    fused.rounding = rounding;
    auto norm = kRmsNorm.From(kInt8RmsNorm(fused));
    norm.y = test.OutputLike(norm.x);
    ExpectComposition(test, kInt8RmsNorm(fused), kRmsNorm(norm), norm.y);
  }
}

TEST_P(Int8Fused, IsSwiGluThenQuantize) {
  OpTester test = MakeTester();
  const Call fused = DrawSwiGluForward(test, kBF16, kRows, kWidth, {});
  auto forward = kSwiGluForward.From(fused);
  forward.y = test.Output(kBF16, {kRows, kWidth});
  ExpectComposition(test, fused, kSwiGluForward(forward), forward.y);
}

TEST_P(Int8Fused, IsSwiGluBackwardThenQuantize) {
  OpTester test = MakeTester();
  const Call fused = DrawSwiGluBackward(test, kBF16, kRows, kWidth, {});
  auto backward = kSwiGluBackward.From(fused);
  backward.dgate_up = test.OutputLike(backward.gate_up);
  ExpectComposition(test, fused, kSwiGluBackward(backward), backward.dgate_up);
}

// Whether a trainer keeps y's columns or makes them again must change no bit.
TEST_P(Int8Fused, MakesTheSameColumnsOfYInBothDirections) {
  for (const int64_t width : {72, 21}) {
    OpTester test = MakeTester();
    const Call call = DrawSwiGluBackward(test, kBF16, 700, width, kOnlyColumns);
    const auto backward = kInt8SwiGluBackward.From(call);
    auto forward =
        kInt8SwiGluForward.From(DrawSwiGluForward(test, kBF16, 700, width, kOnlyColumns));
    forward.gate_up = backward.gate_up;
    test.Check(call);
    test.Check(kInt8SwiGluForward(forward));
    EXPECT_TRUE(test.Bits({backward.y_transposed, backward.y_scale}) ==
                test.Bits({forward.q_transposed, forward.scale_transposed}));
  }
}

}  // namespace
}  // namespace stepfuse::test
