// FlashNorm: the fold, and the linear layer that takes its result.
#include "ops/norm/modulation_reference.h"
#include "ops/norm/norm_reference.h"
#include "support/suite.h"

namespace stepfuse::test {
namespace {

using FoldArgs = stepfuse_flash_norm_fold_forward_args;
using FoldBackwardArgs = stepfuse_flash_norm_fold_backward_args;
using LinearArgs = stepfuse_flash_norm_linear_forward_args;
using LinearBackwardArgs = stepfuse_flash_norm_linear_backward_args;

// The rows of `a` times the transpose of the matrix `b`, as it was before the last call.
Refs TimesTransposeOf(const OpTester& test, const Refs& a, const Tensor& b) {
  const Values b_rows = test.Before(b);
  const int64_t n = b.shape[0], k = b.shape[1];
  Refs out(a.size() / k * n);
  for (int64_t i = 0; i < std::ssize(out); ++i) {
    const int64_t row = i / n * k, column = i % n * k;
    for (int64_t p = 0; p < k; ++p) out[i] += a[row + p] * b_rows[column + p];
  }
  return out;
}

// Adds dy^T h to `sums`, which has the shape of `weight`.
Refs AddWeightGradient(Refs sums, const Tensor& weight, const Refs& dy, const Refs& h) {
  const int64_t outputs = weight.shape[0], inputs = weight.shape[1];
  for (int64_t i = 0; i < std::ssize(dy); ++i) {
    const int64_t row = i / outputs * inputs, output = i % outputs * inputs;
    for (int64_t j = 0; j < inputs; ++j) sums[output + j] += dy[i] * h[row + j];
  }
  return sums;
}

// From fp32, as the library's arithmetic leaves them.
Refs Rounded(Dtype dtype, Refs values) {
  for (Ref& value : values) value = Round(dtype, Round(kF32, value));
  return values;
}

void VerifyFold(OpTester& test, const FoldArgs& args) {
  const Refs weight = AsRefs(test.Before(args.weight));
  test.ExpectClose(args.folded, Scaled(test, weight, args.norm_weight, args.weight_offset));
}

void VerifyFoldBackward(OpTester& test, const FoldBackwardArgs& args) {
  const Refs dfolded = AsRefs(test.Before(args.dfolded));
  ExpectSum(test, args.dweight, Scaled(test, dfolded, args.norm_weight, args.weight_offset),
            args.accumulate);
  ExpectSum(test, args.dnorm_weight, Product(AsRefs(test.Before(args.weight)), dfolded),
            args.accumulate);
}

void VerifyLinear(OpTester& test, const LinearArgs& args) {
  const NormReference norm(test, args.x, kAbsent, 0, STEPFUSE_NORM_ROUND_ONCE);
  const Values rstd = norm.Rstd(args.eps);
  const auto y_from = [&](Refs rows) {
    for (size_t i = 0; i < rows.size(); ++i) rows[i] = rstd[i / Width(args.y)] * rows[i];
    return Shifted(test, std::move(rows), args.bias);
  };
  const Refs product = TimesTransposeOf(test, AsRefs(norm.rows()), args.weight);
  test.ExpectClose(args.rstd, AsRefs(rstd));
  test.ExpectClose(args.y, y_from(product),
                   args.x.dtype == kBF16 ? y_from(Rounded(kBF16, product)) : Refs{});
}

void VerifyLinearBackward(OpTester& test, const LinearBackwardArgs& args) {
  const Dtype dtype = args.x.dtype;
  const NormReference norm(test, args.x, kAbsent, 0, STEPFUSE_NORM_ROUND_ONCE);
  const Values rstd = test.Before(args.rstd);
  const Refs dy = AsRefs(test.Before(args.dy));
  if (IsGiven(args.dx)) {
    const Refs m = Width(args.dy) > 0 ? TimesTransposeOf(test, dy, Transposed(args.weight))
                                      : Refs(Count(args.x));
    test.ExpectClose(args.dx, norm.Dx(rstd, m),
                     dtype == kF32 ? Refs{} : norm.Dx(rstd, Rounded(dtype, m)));
  }
  if (IsGiven(args.dweight)) {
    const Refs start = test.StartOfSum(args.dweight, Count(args.weight), args.accumulate);
    const Refs h = Rounded(dtype, norm.Y(rstd, false));
    test.ExpectClose(args.dweight, AddWeightGradient(start, args.weight, dy, h));
  }
  ExpectSum(test, args.dbias, dy, args.accumulate);
}

const auto kFold = OPERATOR(flash_norm_fold_forward, VerifyFold, INPUT(weight), INPUT(norm_weight),
                            OUTPUT(folded), OPTION(weight_offset, 0));

const auto kFoldBackward = OPERATOR(
    flash_norm_fold_backward, VerifyFoldBackward, INPUT(dfolded), INPUT(weight), INPUT(norm_weight),
    OUTPUT(dweight), OUTPUT(dnorm_weight), OPTION(weight_offset, 0), OPTION(accumulate, 0));

const auto kLinear = OPERATOR(flash_norm_linear_forward, VerifyLinear, INPUT(x), INPUT(weight),
                              INPUT(bias), OUTPUT(y), OUTPUT(rstd), OPTION(eps, 0x1p-23));

const auto kLinearBackward =
    OPERATOR(flash_norm_linear_backward, VerifyLinearBackward, INPUT(dy), INPUT(x), INPUT(weight),
             INPUT(rstd), OUTPUT(dx), OUTPUT(dweight), OUTPUT(dbias), OPTION(accumulate, 0));

FoldArgs DrawFold(OpTester& test, Dtype dtype, int64_t outputs, int64_t inputs) {
  FoldArgs args = kFold.Defaults();
  args.weight = test.Normal(dtype, {outputs, inputs}, 0.1, 0.5);
  args.norm_weight = test.Normal(test.random().ParameterDtype(dtype), {inputs}, 1, 0.5);
  args.folded = test.OutputOver({args.weight});
  args.weight_offset = test.random().OneOf({0, 1});
  return args;
}

FoldBackwardArgs DrawFoldBackward(OpTester& test, const FoldArgs& forward, bool accumulate) {
  const Tensor& weight = forward.weight;
  FoldBackwardArgs args = kFoldBackward.Defaults();
  args.dfolded = test.Upstream(weight);
  args.norm_weight = forward.norm_weight;
  args.weight_offset = forward.weight_offset;
  args.accumulate = accumulate;
  if (test.Gives(0.8)) {
    args.dweight = test.OutputOver({args.dfolded});
    if (accumulate) test.Write(args.dweight, test.random().Normal(Count(weight), 0, 1));
  }
  if (test.Gives(0.8)) {
    args.dnorm_weight = test.ParameterGradient(weight.dtype, {Width(weight)}, accumulate);
  }
  if (IsGiven(args.dnorm_weight) || test.Gives(0.5)) args.weight = weight;
  return args;
}

// Each row has its own size, so that another row's rstd will not pass.
LinearArgs DrawLinear(OpTester& test, Dtype dtype, const Shape& shape, int64_t outputs) {
  Random& random = test.random();
  Values x = random.Normal(Count(shape), 0, random.OneOf({0.01, 1.0, 20.0}));
  for (size_t i = 0; i < x.size(); ++i) x[i] *= 1 + i / shape.back() % 7;

  LinearArgs args = kLinear.Defaults();
  args.x = test.Input(dtype, shape, x);
  args.weight = test.Normal(dtype, {outputs, shape.back()}, 0.02, 0.2);
  if (test.Gives()) args.bias = test.Normal(random.ParameterDtype(dtype), {outputs});
  args.y = test.Output(dtype, WithWidth(shape, outputs));
  if (test.Gives()) args.rstd = test.Output(kF32, Leading(shape), Layout::kSpaced);
  args.eps = random.OneOf({args.eps, 1e-6, 0.1});
  return args;
}

// The backward pass is defined on whatever was saved, so any rstd will do.
LinearBackwardArgs DrawLinearBackward(OpTester& test, Dtype dtype, const Shape& shape,
                                      int64_t outputs) {
  LinearBackwardArgs args = kLinearBackward.Defaults();
  args.dy = test.Normal(dtype, WithWidth(shape, outputs), 0.25);
  args.x = test.Normal(dtype, shape, 0, 2);
  args.weight = test.Normal(dtype, {outputs, shape.back()}, 0.02, 0.2);
  args.rstd = test.Normal(kF32, Leading(shape), 0.5, 0.05, Layout::kSpaced);
  args.accumulate = test.random().Chance();
  if (test.Gives()) args.dx = test.OutputLike(args.x);
  if (test.Gives())
    args.dweight = test.ParameterGradient(dtype, ShapeOf(args.weight), args.accumulate);
  if (test.Gives()) args.dbias = test.ParameterGradient(dtype, {outputs}, args.accumulate);
  return args;
}

void CheckLinear(OpTester& test, Dtype dtype, const Shape& shape, int64_t outputs) {
  test.Check(kLinear(DrawLinear(test, dtype, shape, outputs)));
  test.Release();
  test.Check(kLinearBackward(DrawLinearBackward(test, dtype, shape, outputs)));
}

void ExerciseFold(OpTester& test, Dtype dtype, const Shape& shape) {
  const FoldArgs forward = DrawFold(test, dtype, Count(Leading(shape)), shape.back());
  test.Check(kFold(forward));
  test.Check(kFoldBackward(DrawFoldBackward(test, forward, test.random().Chance())));
}

void ExerciseLinear(OpTester& test, Dtype dtype, const Shape& shape) {
  CheckLinear(test, dtype, shape, test.random().OneOf({1, 7, 8, 24, 40}));
}

TEST_OPERATOR(FlashNormFold, ExerciseFold, 65536);
TEST_OPERATOR(FlashNormLinear, ExerciseLinear, 4096);

TEST_P(FlashNormFold, TakesEachSubsetOfGradientsOverwrittenOrAddedTo) {
  for (const int64_t inputs : {64, 1283}) {
    for (const bool accumulate : {false, true}) {
      OpTester test = MakeTester();
      const FoldBackwardArgs args =
          DrawFoldBackward(test, DrawFold(test, kBF16, 41, inputs), accumulate);
      CheckEachSubset(test, kFoldBackward(args), {"dweight", "dnorm_weight"});
    }
  }
}

TEST_P(FlashNormFold, RefusesBadArguments) {
  OpTester test = MakeTester();
  const FoldArgs forward = DrawFold(test, kBF16, 16, 16);
  EXPECT_UNSUPPORTED(test, kFold, forward, weight, Transposed(forward.weight));
  EXPECT_INVALID(test, kFold, forward, norm_weight, kAbsent);
  EXPECT_INVALID(test, kFold, forward, norm_weight, test.Normal(kBF16, {16, 16}));
  EXPECT_INVALID(test, kFold, forward, folded, kAbsent);
  EXPECT_INVALID(test, kFold, forward, weight_offset, kNan);

  const FoldBackwardArgs backward = DrawFoldBackward(test, forward, false);
  EXPECT_INVALID(test, kFoldBackward, backward, weight, kAbsent);
  EXPECT_INVALID(test, kFoldBackward, backward, dweight, backward.weight);
}

// On a GPU, one row takes a kernel of its own in place of a GEMM.
TEST_P(FlashNormLinear, TakesEachSmallNumberOfRows) {
  uint64_t seed = 0;
  for (const int64_t rows : {1, 2, 3, 4, 5, 9}) {
    for (const int64_t inputs : {1, 8, 250, 1023, 2056}) {
      for (const Dtype dtype : kFloatDtypes) {
        OpTester test =
            MakeTester({.seed = ++seed,
                        .all_tensors = false,
                        .placement = seed % 2 == 0 ? Placement::kPacked : Placement::kPadded});
        test.Check(
            kLinear(DrawLinear(test, dtype, {rows, inputs}, test.random().OneOf({1, 16, 67}))));
      }
    }
  }
}

TEST_P(FlashNormLinear, TakesAFewRowsAndALargeWeight) {
  uint64_t seed = 0;
  for (const int64_t rows : {1, 3, 4, 5}) {
    for (const Shape& weight : {Shape{20011, 64}, {264, 4096}, {9, 70000}}) {
      OpTester test = MakeTester({.seed = ++seed});
      const Dtype dtype = test.random().FloatDtype();
      test.Check(kLinear(DrawLinear(test, dtype, {rows, weight[1]}, weight[0])));
    }
  }
}

// Without dx, and in the forward pass in fp16, the workspace holds some of the rows at a time.
TEST_P(FlashNormLinear, TakesALargeBatchWithAnyWorkspace) {
  uint64_t seed = 0;
  for (const Dtype dtype : kFloatDtypes) {
    for (const double share : {0.0, 0.01, 1.0}) {
      OpTester test = MakeTester({.seed = ++seed, .workspace_share = share});
      test.Check(kLinear(DrawLinear(test, dtype, {3, 701, 72}, 56)));
      CheckEachSubset(test, kLinearBackward(DrawLinearBackward(test, dtype, {3, 701, 72}, 56)),
                      {"dx"});
    }
  }
}

TEST_P(FlashNormLinear, TakesEachSubsetOfGradients) {
  for (uint64_t seed = 0; seed < 6; ++seed) {
    OpTester test = MakeTester({.seed = seed, .workspace_share = seed % 2 * 1.0});
    const LinearBackwardArgs args =
        DrawLinearBackward(test, kFloatDtypes[seed % 3], {2, 9, 72}, 24);
    CheckEachSubset(test, kLinearBackward(args), {"dx", "dweight", "dbias"});
  }
}

TEST_P(FlashNormLinear, TakesAWeightWithNoOutputs) {
  for (const int64_t rows : {2, 9}) {
    OpTester test = MakeTester();
    CheckLinear(test, kBF16, {rows, 64}, 0);
  }
}

// Before it is scaled, the product is about 5e6 in the first case and 1e-8 in the second.
TEST_P(FlashNormLinear, KeepsAProductThatFp16CannotHold) {
  for (const int64_t rows : {1, 4, 5, 70}) {
    for (const bool is_huge : {true, false}) {
      OpTester test = MakeTester({.workspace_share = 0});
      LinearArgs args = DrawLinear(test, kF16, {rows, 256}, 24);
      const double x_size = is_huge ? 2e4 : 1e-6, weight_size = is_huge ? 1 : 4e-5;
      test.Write(args.x, test.random().Normal(rows * 256, x_size, x_size / 2));
      test.Write(args.weight, test.random().Normal(24 * 256, weight_size, weight_size / 2));
      args.bias = kAbsent;
      args.eps = 1e-20;
      test.Check(kLinear(args));
    }
  }
}

TEST_P(FlashNormLinear, AfterTheFoldIsRmsNormAndThenALinearLayer) {
  for (const int64_t rows : {2, 19}) {
    OpTester test = MakeTester();
    FoldArgs fold = DrawFold(test, kF32, 24, 72);
    fold.weight_offset = 1;
    LinearArgs linear = DrawLinear(test, kF32, {rows, 72}, 24);
    linear.weight = fold.folded;
    LinearBackwardArgs backward = DrawLinearBackward(test, kF32, {rows, 72}, 24);
    backward.x = linear.x;
    backward.weight = fold.folded;
    backward.rstd = linear.rstd;
    backward.accumulate = 0;
    FoldBackwardArgs unfold = DrawFoldBackward(test, fold, false);
    unfold.dfolded = backward.dweight;
    for (const Call& call :
         {kFold(fold), kLinear(linear), kLinearBackward(backward), kFoldBackward(unfold)}) {
      test.Check(call);
    }

    const NormReference norm(test, linear.x, fold.norm_weight, 1, STEPFUSE_NORM_ROUND_ONCE);
    const Values rstd = norm.Rstd(linear.eps);
    const Refs normed = norm.Y(rstd, false), dy = AsRefs(test.Before(backward.dy));
    const Refs dnormed = TimesTransposeOf(test, dy, Transposed(fold.weight));
    test.ExpectClose(linear.y,
                     Shifted(test, TimesTransposeOf(test, normed, fold.weight), linear.bias));
    test.ExpectClose(backward.dx, norm.Dx(rstd, dnormed));
    test.ExpectClose(unfold.dweight, AddWeightGradient(Refs(24 * 72), fold.weight, dy, normed));
    norm.ExpectDweight(test, unfold.dnorm_weight, false, rstd, dnormed);
  }
}

TEST_P(FlashNormLinear, RefusesBadArguments) {
  OpTester test = MakeTester();
  test.ExpectRefused(kLinear(DrawLinear(test, kBF16, {4, 0}, 8)), STEPFUSE_INVALID_ARGUMENT, "x");
  const LinearArgs forward = DrawLinear(test, kBF16, {16, 16}, 16);
  EXPECT_UNSUPPORTED(test, kLinear, forward, x, FirstRowRepeated(forward.x));
  EXPECT_UNSUPPORTED(test, kLinear, forward, weight, FirstRowRepeated(forward.weight));
  EXPECT_INVALID(test, kLinear, forward, weight, kAbsent);
  EXPECT_INVALID(test, kLinear, forward, weight, test.Normal(kF32, {16, 16}));
  EXPECT_INVALID(test, kLinear, forward, y, forward.x);
  EXPECT_INVALID(test, kLinear, forward, y, Slice(forward.y, 0, 0, 15));
  EXPECT_INVALID(test, kLinear, forward, eps, -1);

  const LinearBackwardArgs backward = DrawLinearBackward(test, kBF16, {16, 16}, 16);
  EXPECT_UNSUPPORTED(test, kLinearBackward, backward, dy, FirstRowRepeated(backward.dy));
  EXPECT_INVALID(test, kLinearBackward, backward, rstd, kAbsent);
  EXPECT_INVALID(test, kLinearBackward, backward, dx, backward.x);
  EXPECT_INVALID(test, kLinearBackward, backward, dx, backward.dy);
}

}  // namespace
}  // namespace stepfuse::test
