// The scaled INT8 product. On Hopper, an n that is a multiple of 32 takes the tuned kernel.
#include "ops/quantize/int8_suite.h"

namespace stepfuse::test {
namespace {

using MatmulArgs = stepfuse_int8_matmul_args;

void VerifyMatmul(OpTester& test, const MatmulArgs& args) {
  ExpectProduct(test, args.out, BiasAndAddend(test, args.out, args.bias, args.addend),
                {args.a, args.a_scale}, {args.b, args.b_scale});
}

const auto kMatmul = OPERATOR(int8_matmul, VerifyMatmul, INPUT(a), INPUT(b), INPUT(a_scale),
                              INPUT(b_scale), INPUT(bias), INPUT(addend), OUTPUT(out));

Tensor DrawOperand(OpTester& test, int64_t rows, int64_t k) {
  const Tensor q = AlignedInt8(test, rows, k);
  test.Write(q, test.random().Integers(rows * k, -128, 127));
  return q;
}

// `size` is m, n and k.
MatmulArgs DrawMatmul(OpTester& test, Dtype dtype, const Shape& size) {
  const int64_t m = size[0], n = size[1], k = size[2];
  MatmulArgs args = kMatmul.Defaults();
  args.a = DrawOperand(test, m, k);
  args.b = DrawOperand(test, n, k);
  args.a_scale = test.Normal(kF32, {m}, 0.01, 0.002, Layout::kSpaced);
  args.b_scale =
      test.Normal(kF32, {n}, 0.002, 0.0005, test.Shares() ? Layout::kSpaced : Layout::kDense);
  if (test.Gives(0.5)) args.bias = test.Normal(test.random().FloatDtype(), {n});
  if (test.Gives(0.5)) args.addend = test.Normal(dtype, {m, n});
  args.out = IsGiven(args.addend) ? test.OutputOver({args.addend}) : test.Output(dtype, {m, n});
  return args;
}

// The plain sums, in F32.
MatmulArgs DrawSums(OpTester& test, const Shape& size) {
  MatmulArgs args = DrawMatmul(test, kF32, size);
  test.Write(args.a_scale, {1});
  test.Write(args.b_scale, {1});
  args.bias = args.addend = kAbsent;
  return args;
}

void ExerciseMatmul(OpTester& test, Dtype dtype, const Shape& shape) {
  const int64_t k = 16 * test.random().Magnitude(20);
  test.Check(kMatmul(DrawMatmul(test, dtype, {ContractRows(test, shape), shape.back(), k})));
}

TEST_INT8_OPERATOR(Int8Matmul, ExerciseMatmul, 512);

// In each dtype: plain, with a bias and an addend, and added in place.
void CheckEachResult(Device& device, const Shape& size, Conditions conditions = {}) {
  for (const Dtype dtype : kFloatDtypes) {
    ++conditions.seed;
    OpTester test(device, conditions);
    MatmulArgs args = DrawMatmul(test, dtype, size);
    test.Check(kMatmul(args));
    test.Rewind();
    args.bias = kAbsent;
    MatmulArgs plain = args;
    plain.addend = kAbsent;
    test.Check(kMatmul(plain));
    args.out = args.addend;
    test.Check(kMatmul(args));
  }
}

// The tuned kernel's tiles are 256 by 256, and it sums 128 at each step. A tile's results leave
// during the next one's first eight steps.
TEST_P(Int8Matmul, TakesWholeAndPartialTiles) {
  for (const Shape& size : {Shape{1, 32, 16},
                            {256, 256, 128},
                            {129, 96, 144},
                            {263, 288, 256},
                            {9, 416, 1024},
                            {70, 160, 1168}}) {
    CheckEachResult(device(), size, {.placement = Placement::kPadded});
  }
}

TEST_P(Int8Matmul, TakesAnyWidthAndAlignmentOfTheResult) {
  for (const Shape& size : {Shape{1, 1, 16}, {130, 129, 80}, {7, 264, 528}, {33, 64, 64}}) {
    CheckEachResult(device(), size);
    CheckEachResult(device(), size, {.placement = Placement::kScattered});
  }
}

// More tiles than a GPU has clusters, with little in each.
TEST_P(Int8Matmul, TakesSeveralTilesInEachCluster) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all sizes";
  uint64_t seed = 0;
  for (const Dtype dtype : {kBF16, kF32}) {
    OpTester test = MakeTester({.seed = ++seed});
    test.Check(kMatmul(DrawMatmul(test, dtype, {2, 140 * 256 + 32, dtype == kF32 ? 16 : 256})));
  }
}

// Also in bands of tiles, the last of them short, and with a dozen tiles for each cluster.
TEST_P(Int8Matmul, TakesALargeNumberOfTilesAlikeEveryTime) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all sizes";
  for (const Shape& size : {Shape{2309, 2080, 16},
                            {2560, 2048, 128},
                            {36001, 96, 256},
                            {2100, 2144, 1152},
                            {3, 204800, 16},
                            {1100, 1031, 272}}) {
    CheckEachResult(device(), size,
                    {.placement = Placement::kPadded, .execution = Execution::kRepeated});
  }
}

TEST_P(Int8Matmul, TakesEmptyOperands) {
  for (const Shape& size : {Shape{0, 32, 16}, {5, 0, 16}, {5, 32, 0}, {130, 7, 0}, {0, 0, 0}}) {
    CheckEachResult(device(), size);
  }
}

// The sums pass 2^26, where fp32 has no odd numbers, and cancel to what the last 16 terms give.
TEST_P(Int8Matmul, SumsExactly) {
  constexpr int64_t kHalf = 5008;
  for (const int64_t n : {32, 3}) {
    OpTester test = MakeTester();
    const MatmulArgs args = DrawSums(test, {2, n, 2 * kHalf + 16});
    test.Write(args.a, {127});
    test.Write(Slice(args.b, 1, 0, kHalf), {127});
    test.Write(Slice(args.b, 1, kHalf, kHalf), {-127});
    test.Write(Slice(args.b, 1, 2 * kHalf, 16), {3, 0, 0, -2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0});
    test.Check(kMatmul(args));
    test.ExpectValues(args.out, {127});
  }
}

// 131,072 products of -128 with itself are 2^31.
TEST_P(Int8Matmul, TakesALargeSumThatWouldOverflow) {
  for (const Shape& size : {Shape{2, OnGpu() ? 32 : 1, 131072}, {2, 3, 130816}, {1, 3, 270000}}) {
    OpTester test = MakeTester();
    const MatmulArgs args = DrawSums(test, size);
    test.Write(args.a, {-128});
    for (const double b : {-128, 127}) {
      test.Write(args.b, {b});
      test.Check(kMatmul(args));
      test.ExpectValues(args.out, {-128 * b * size[2]});
    }
  }
}

TEST_P(Int8Matmul, AddsTheBiasAndAddendOnceToALongSum) {
  for (const int64_t n : {OnGpu() ? 32 : 1, 3}) {
    OpTester test = MakeTester();
    test.Check(kMatmul(DrawMatmul(test, n == 3 ? kF32 : kBF16, {2, n, 130816 + 16})));
  }
}

TEST_P(Int8Matmul, ShowsANanOrInfinityInAnyInput) {
  for (const Dtype dtype : kFloatDtypes) {
    for (const int64_t n : {64, 13}) {
      OpTester test = MakeTester();
      CheckSpecialValuesAreShown(test, kMatmul(DrawMatmul(test, dtype, {9, n, 32})));
    }
  }
}

TEST_P(Int8Matmul, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  for (const Shape& size : {Shape{kTailRows, 7168, 16}, {kTailRows, 32, 7168}}) {
    OpTester test = MakeTester({.batch_rows = 299600});
    test.Check(kMatmul(DrawMatmul(test, kBF16, size)));
  }
}

TEST_P(Int8Matmul, RefusesBadArguments) {
  OpTester test = MakeTester();
  const auto& op = kMatmul;
  const MatmulArgs args = DrawMatmul(test, kBF16, {4, 8, 32});
  const Tensor misaligned = Slice(DrawOperand(test, 8, 48), 1, 1, 32);
  EXPECT_REFUSAL(test, op, args, a, Slice(args.a, 1, 0, 24), UNSUPPORTED, SHAPE, a);
  EXPECT_REFUSAL(test, op, args, a, FirstRowRepeated(args.a), UNSUPPORTED, LAYOUT, a);
  EXPECT_REFUSAL(test, op, args, a, WithDtype(args.a, kE4M3), INVALID_ARGUMENT, DTYPE, a);
  EXPECT_REFUSAL(test, op, args, b, misaligned, UNSUPPORTED, LAYOUT, b);
  EXPECT_REFUSAL(test, op, args, b, Slice(args.b, 1, 0, 16), INVALID_ARGUMENT, SHAPE, b);
  EXPECT_REFUSAL(test, op, args, b_scale, kAbsent, INVALID_ARGUMENT, MISSING, b_scale);
  EXPECT_REFUSAL(test, op, args, addend, WithDtype(args.addend, kF16), INVALID_ARGUMENT, DTYPE,
                 addend);
  EXPECT_REFUSAL(test, op, args, out, kAbsent, INVALID_ARGUMENT, MISSING, out);
}

}  // namespace
}  // namespace stepfuse::test
