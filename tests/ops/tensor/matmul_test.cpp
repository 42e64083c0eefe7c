#include "support/suite.h"

namespace stepfuse::test {
namespace {

using MatmulArgs = stepfuse_matmul_args;

void VerifyMatmul(OpTester& test, const MatmulArgs& args) {
  const Tensor a_view = args.transpose_a ? Transposed(args.a) : args.a;
  const Values a = test.Before(a_view);
  const Values b_columns = test.Before(args.transpose_b ? args.b : Transposed(args.b));
  const int64_t m = args.out.shape[args.out.rank - 2], n = Width(args.out), k = Width(a_view);
  const Values addend = test.BeforeOr(args.beta != 0 ? args.addend : kAbsent, Count(args.out), 0);
  Refs out(Count(args.out));
  for (int64_t i = 0; i < std::ssize(out); ++i) {
    const int64_t row = i / n, column = row / m * n + i % n;
    Ref dot;
    for (int64_t p = 0; p < k; ++p) dot += a[row * k + p] * b_columns[column * k + p];
    out[i] = args.alpha * dot + args.beta * addend[i];
  }
  test.ExpectClose(args.out, out);
}

const auto kMatmul =
    OPERATOR(matmul, VerifyMatmul, INPUT(a), INPUT(b), INPUT(addend), OUTPUT(out),
             OPTION(transpose_a, 0), OPTION(transpose_b, 0), OPTION(alpha, 1), OPTION(beta, 1));

Shape Matrices(const Shape& batch, int64_t rows, int64_t columns) {
  return Appended(Appended(batch, rows), columns);
}

// Stored by rows or by columns, and sometimes repeated along a batch dimension.
Tensor DrawOperand(OpTester& test, Dtype dtype, const Shape& batch, int64_t rows, int64_t columns) {
  const bool by_columns = test.random().Chance();
  if (by_columns) std::swap(rows, columns);
  Tensor view = test.Normal(dtype, Matrices(batch, rows, columns), 0.2, 1, Layout::kHeads);
  for (size_t dim = 0; dim < batch.size(); ++dim) {
    if (test.Shares(0.2)) view = WithStride(view, dim, 0);
  }
  return by_columns ? Transposed(view) : view;
}

MatmulArgs DrawMatmul(OpTester& test, Dtype dtype, const Shape& batch, int64_t m, int64_t n,
                      int64_t k) {
  Random& random = test.random();
  MatmulArgs args = kMatmul.Defaults();
  args.a = DrawOperand(test, dtype, batch, m, k);
  args.b = DrawOperand(test, dtype, batch, k, n);
  args.transpose_a = random.Chance();
  args.transpose_b = random.Chance();
  if (args.transpose_a) args.a = Transposed(args.a);
  if (args.transpose_b) args.b = Transposed(args.b);

  const Dtype out_dtype = random.ParameterDtype(dtype);
  if (test.Gives(0.5)) {
    args.addend = test.Normal(out_dtype, Matrices(batch, m, n), 0, 3, Layout::kHeads);
    args.out = test.OutputOver({args.addend}, Layout::kHeads);
  } else {
    args.out = test.Output(out_dtype, Matrices(batch, m, n), Layout::kHeads);
  }
  args.alpha = random.OneOf({1.0, -0.3});
  args.beta = random.OneOf({1.0, 1.0, 0.6, 0.0});
  return args;
}

void ExerciseMatmul(OpTester& test, Dtype dtype, const Shape& shape) {
  const Shape rows = shape.size() > 1 ? Leading(shape) : Shape{1};
  const int64_t n = test.random().OneOf({1, 7, 8, 24, 40});
  test.Check(kMatmul(DrawMatmul(test, dtype, Leading(rows), rows.back(), n, shape.back())));
}

TEST_OPERATOR(Matmul, ExerciseMatmul, 2048);

TEST_P(Matmul, TakesEmptyProducts) {
  for (uint64_t seed = 0; seed < 12; ++seed) {
    OpTester test = MakeTester(DrawConditions(seed));
    test.Check(kMatmul(DrawMatmul(test, kFloatDtypes[seed % 3], {2}, 5, 8, 0)));
    test.Check(kMatmul(DrawMatmul(test, kFloatDtypes[seed % 3], {}, 5, 0, 8)));
    test.Check(kMatmul(DrawMatmul(test, kFloatDtypes[seed % 3], {0}, 5, 8, 8)));
  }
}

TEST_P(Matmul, DoesNotReadTheAddendWhenBetaIsZero) {
  for (const Dtype dtype : kFloatDtypes) {
    OpTester test = MakeTester();
    MatmulArgs args = DrawMatmul(test, dtype, {}, 16, 16, 16);
    args.beta = 0;
    test.Write(args.addend, {kNan});
    test.Check(kMatmul(args));
    args.out = args.addend;
    test.Check(kMatmul(args));
  }
}

// TF32 would drop the low bits of each input, and the errors of equal terms would all add up.
TEST_P(Matmul, KeepsEveryBitOfFp32Inputs) {
  OpTester test = MakeTester();
  MatmulArgs args = kMatmul.Defaults();
  args.a = args.b = test.Input(kF32, {128, 128}, {1 + 0x1p-12});
  args.out = test.OutputLike(args.a);
  test.Check(kMatmul(args));
}

// A long, thin product invites a split sum, whose parts must not be kept in 16 bits.
TEST_P(Matmul, SumsLargeProductsInFp32) {
  uint64_t seed = 0;
  for (const Dtype dtype : kFloatDtypes) {
    for (const double share : {0.0, 1.0}) {
      OpTester test =
          MakeTester({.seed = ++seed, .workspace_share = share, .execution = Execution::kRepeated});
      test.Check(kMatmul(DrawMatmul(test, dtype, {}, 16, 24, 16384)));
      test.Check(kMatmul(DrawMatmul(test, dtype, {2}, 264, 392, 128)));
    }
  }
}

TEST_P(Matmul, RefusesBadArguments) {
  OpTester test = MakeTester();
  MatmulArgs args = kMatmul.Defaults();
  args.a = test.Normal(kBF16, {2, 8, 8});
  args.b = test.Normal(kBF16, {2, 8, 8});
  args.out = test.OutputLike(args.a);
  EXPECT_INVALID(test, kMatmul, args, b, WithDtype(args.b, kF16));
  EXPECT_INVALID(test, kMatmul, args, b, Slice(args.b, 0, 0, 1));
  EXPECT_INVALID(test, kMatmul, args, b, test.Normal(kBF16, {8, 8}));
  EXPECT_INVALID(test, kMatmul, args, out, args.a);
  EXPECT_INVALID(test, kMatmul, args, out, WithDtype(args.out, kF16));
  EXPECT_INVALID(test, kMatmul, args, addend, test.Normal(kF32, {2, 8, 8}));
  EXPECT_UNSUPPORTED(test, kMatmul, args, out, Transposed(args.out));
  EXPECT_UNSUPPORTED(test, kMatmul, args, a, WithStride(args.a, 1, 4));
  const Tensor every_second_column =
      WithStride(Slice(test.Normal(kBF16, {2, 8, 16}), 2, 0, 8), 2, 2);
  EXPECT_UNSUPPORTED(test, kMatmul, args, a, every_second_column);
}

}  // namespace
}  // namespace stepfuse::test
