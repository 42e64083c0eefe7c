#include "ops/norm/modulation_reference.h"
#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_layer_norm_forward_args;
using BackwardArgs = stepfuse_layer_norm_backward_args;

Refs RowMeans(const Refs& rows, int64_t width) {
  Refs means(rows.size() / width);
  for (size_t row = 0; row < means.size(); ++row) {
    for (size_t i = row * width; i < (row + 1) * width; ++i) means[row] += rows[i];
    means[row] = means[row] / width;
  }
  return means;
}

Refs Normalised(Refs x, int64_t width, const Refs& mean, const Values& rstd) {
  for (size_t row = 0; row < mean.size(); ++row) {
    for (size_t i = row * width; i < (row + 1) * width; ++i) x[i] = (x[i] - mean[row]) * rstd[row];
  }
  return x;
}

void VerifyForward(OpTester& test, const ForwardArgs& args) {
  const int64_t width = Width(args.x);
  const Refs x = AsRefs(test.Before(args.x));
  const Refs mean = RowMeans(x, width);
  Values rstd(mean.size());
  for (size_t row = 0; row < mean.size(); ++row) {
    double squares = 0;
    for (size_t i = row * width; i < (row + 1) * width; ++i) {
      const double distance = x[i].value - mean[row].value;
      squares += distance * distance;
    }
    rstd[row] = 1 / std::sqrt(squares / width + args.eps);
  }
  Refs n = Shifted(test, Scaled(test, Normalised(x, width, mean, rstd), args.weight), args.bias);
  test.ExpectClose(args.mean, mean);
  test.ExpectClose(args.rstd, AsRefs(rstd));
  test.ExpectClose(args.y, Modulated(test, std::move(n), args.scale, args.shift));
}

void VerifyBackward(OpTester& test, const BackwardArgs& args) {
  const int64_t width = Width(args.x);
  const Values rstd = test.Before(args.rstd);
  const Refs h =
      Normalised(AsRefs(test.Before(args.x)), width, AsRefs(test.Before(args.mean)), rstd);
  const Refs dy = AsRefs(test.Before(args.dy));
  const Refs e = Scaled(test, dy, args.scale, 1);
  if (IsGiven(args.dx)) {
    Refs m = Scaled(test, e, args.weight);
    const Refs mean_m = RowMeans(m, width), mean_mh = RowMeans(Product(m, h), width);
    for (size_t i = 0; i < m.size(); ++i) m[i] = m[i] - h[i] * mean_mh[i / width];
    test.ExpectClose(args.dx, Normalised(std::move(m), width, mean_m, rstd));
  }
  ExpectSum(test, args.dweight, Product(e, h), args.accumulate);
  ExpectSum(test, args.dbias, e, args.accumulate);
  if (IsGiven(args.dscale)) {
    ExpectSum(test, args.dscale,
              Product(Shifted(test, Scaled(test, h, args.weight), args.bias), dy));
  }
  ExpectSum(test, args.dshift, dy);
}

const auto kForward =
    OPERATOR(layer_norm_forward, VerifyForward, INPUT(x), INPUT(weight), INPUT(bias), INPUT(scale),
             INPUT(shift), OUTPUT(y), OUTPUT(mean), OUTPUT(rstd), OPTION(eps, 1e-5));

const auto kBackward =
    OPERATOR(layer_norm_backward, VerifyBackward, INPUT(dy), INPUT(x), INPUT(weight), INPUT(bias),
             INPUT(scale), INPUT(mean), INPUT(rstd), OUTPUT(dx), OUTPUT(dweight), OUTPUT(dbias),
             OUTPUT(dscale), OUTPUT(dshift), OPTION(accumulate, 0));

// With no parameters, and the default eps.
ForwardArgs Forward(OpTester& test, const Tensor& x) {
  ForwardArgs args = kForward.Defaults();
  args.x = x;
  args.y = test.OutputOver({x});
  if (test.Gives()) args.mean = test.Output(kF32, Leading(ShapeOf(x)), Layout::kSpaced);
  if (test.Gives()) args.rstd = test.Output(kF32, Leading(ShapeOf(x)), Layout::kSpaced);
  return args;
}

// Each row has its own centre, so that another row's statistics will not pass.
ForwardArgs DrawForward(OpTester& test, Dtype dtype, const Shape& shape, bool affine = true) {
  Random& random = test.random();
  const int64_t width = shape.back();
  const double deviation = random.OneOf({0.01, 1.0, 20.0});
  const Values centres = random.Normal(Count(Leading(shape)), 0, deviation);
  Values x = random.Normal(Count(shape), 0, deviation);
  for (size_t i = 0; i < x.size(); ++i) x[i] += centres[i / width];

  ForwardArgs args = Forward(test, test.Input(dtype, shape, x));
  if (affine && test.Gives())
    args.weight = test.Normal(random.ParameterDtype(dtype), {width}, 1, 0.5);
  if (affine && test.Gives()) args.bias = test.Normal(random.ParameterDtype(dtype), {width});
  args.eps = random.OneOf({args.eps, 1e-6, 0.1});
  return args;
}

// The backward pass is defined on whatever was saved, so any statistics will do.
BackwardArgs DrawBackward(OpTester& test, Dtype dtype, const Shape& shape, bool affine = true) {
  Random& random = test.random();
  const Shape width = {shape.back()};
  BackwardArgs args = kBackward.Defaults();
  args.x = test.Normal(dtype, shape, 0.3, 2);
  args.mean = test.Normal(kF32, Leading(shape), 0.3, 0.5, Layout::kSpaced);
  args.rstd = test.Normal(kF32, Leading(shape), 0.5, 0.05, Layout::kSpaced);
  args.dy = test.Upstream(args.x);
  if (test.Gives(0.8)) args.dx = test.OutputOver({args.dy});
  args.accumulate = random.Chance();
  if (!affine) return args;
  if (test.Gives(0.8)) {
    args.weight = test.Normal(random.ParameterDtype(dtype), width, 1, 0.5);
    if (test.Gives()) args.dweight = test.ParameterGradient(dtype, width, args.accumulate);
  }
  if (test.Gives()) args.bias = test.Normal(random.ParameterDtype(dtype), width);
  if (test.Gives()) args.dbias = test.ParameterGradient(dtype, width, args.accumulate);
  return args;
}

void ExerciseLayerNorm(OpTester& test, Dtype dtype, const Shape& shape) {
  test.Check(kForward(DrawForward(test, dtype, shape)));
  test.Release();
  test.Check(kBackward(DrawBackward(test, dtype, shape)));
}

// Half of the cases have no weight or bias, as in AdaLN.
void ExerciseModulatedLayerNorm(OpTester& test, Dtype dtype, const Shape& shape) {
  const bool affine = test.random().Chance();
  test.Check(kForward(WithModulations(test, DrawForward(test, dtype, shape, affine))));
  test.Release();
  test.Check(kBackward(WithModulationGradients(test, DrawBackward(test, dtype, shape, affine))));
}

TEST_ROW_OPERATOR(LayerNorm, ExerciseLayerNorm);
TEST_ROW_OPERATOR(ModulatedLayerNorm, ExerciseModulatedLayerNorm);
TEST_MODULATIONS(ModulatedLayerNorm, ExerciseModulatedLayerNorm);

// On a GPU: part of a warp, a block, a cluster, and with some not a whole number of packets.
constexpr int64_t kWidths[] = {30, 128, 1000, 4096, 4098, 40000};

TEST_P(LayerNorm, FindsASmallVarianceBesideABigMean) {
  for (const int64_t width : kWidths) {
    OpTester test = MakeTester();
    const ForwardArgs args = Forward(test, test.Input(kF32, {2, width}, {9999, 10001}));
    test.Check(kForward(args));
    test.ExpectValues(args.y, {-0.999995, 0.999995}, 1e-4);
  }
}

// The other way to cancel: measuring distances from a value that is far from the mean.
TEST_P(LayerNorm, FindsTheVarianceWhenTheFirstValueIsAnOutlier) {
  for (const int64_t width : kWidths) {
    OpTester test = MakeTester();
    Values x = test.random().Normal(8 * width, 0, 1);
    for (size_t i = 0; i < x.size(); i += width) x[i] += 3000;
    test.Check(kForward(Forward(test, test.Input(kF32, {8, width}, x))));
  }
}

TEST_P(LayerNorm, FindsNoVarianceInAConstantRowFarFromZero) {
  for (const int64_t width : kWidths) {
    OpTester test = MakeTester();
    const ForwardArgs args = Forward(test, test.Input(kF32, {2, width}, {10000.1}));
    test.Check(kForward(args));
    test.ExpectValues(args.rstd, {1 / std::sqrt(args.eps)}, 1e-3);
  }
}

// A mean that is off by one ulp of fp32 would give 1.2 here, which the error bound alone allows.
TEST_P(LayerNorm, MapsAConstantRowToZeros) {
  for (const int64_t width : kWidths) {
    for (const double value : {0, 60000}) {
      OpTester test = MakeTester();
      const ForwardArgs args = Forward(test, test.Input(kF16, {2, width}, {value}));
      test.Check(kForward(args));
      test.ExpectValues(args.y, {0}, 1e-6);
    }
  }
}

TEST_P(LayerNorm, KeepsANanWithinItsRow) {
  for (const int64_t width : kWidths) {
    OpTester test = MakeTester();
    Values x = test.random().Normal(3 * width, 0, 1);
    x[width + width / 2] = kNan;
    test.AllowNan();
    test.Check(kForward(Forward(test, test.Input(kBF16, {3, width}, x))));
  }
}

TEST_P(LayerNorm, RefusesBadArguments) {
  OpTester test = MakeTester();
  const ForwardArgs forward = DrawForward(test, kBF16, {16, 16});
  EXPECT_UNSUPPORTED(test, kForward, forward, x, Transposed(forward.x));
  EXPECT_INVALID(test, kForward, forward, x, kAbsent);
  EXPECT_INVALID(test, kForward, forward, y, kAbsent);
  EXPECT_INVALID(test, kForward, forward, y, WithDtype(forward.y, kF16));
  EXPECT_INVALID(test, kForward, forward, bias, WithDtype(forward.bias, kF16));
  EXPECT_INVALID(test, kForward, forward, mean, WithDtype(forward.mean, kBF16));
  EXPECT_INVALID(test, kForward, forward, rstd, forward.mean);
  EXPECT_INVALID(test, kForward, forward, eps, -1);
  EXPECT_INVALID(test, kForward, forward, eps, kNan);

  const BackwardArgs backward = DrawBackward(test, kBF16, {16, 16});
  EXPECT_INVALID(test, kBackward, backward, mean, kAbsent);
  EXPECT_INVALID(test, kBackward, backward, rstd, kAbsent);
  EXPECT_INVALID(test, kBackward, backward, weight, kAbsent);
  EXPECT_INVALID(test, kBackward, backward, dx, backward.x);
  EXPECT_INVALID(test, kBackward, backward, dbias, backward.dweight);
  EXPECT_INVALID(test, kBackward, backward, accumulate, 2);
}

TEST_P(LayerNorm, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  OpTester test = MakeTester({.batch_rows = 524296});
  ExerciseLayerNorm(test, kBF16, {kTailRows, 4096});
}

TEST_P(ModulatedLayerNorm, TakesEachSubsetOfParameters) {
  for (const Shape& shape : {Shape{2, 5, 64}, {3, 2, 1283}}) {
    OpTester test = MakeTester({.sample_rank = 1});
    const ForwardArgs forward = WithModulations(test, DrawForward(test, kBF16, shape));
    CheckEachSubset(test, kForward(forward), {"weight", "bias", "scale", "shift"});
    BackwardArgs backward = WithModulationGradients(test, DrawBackward(test, kBF16, shape));
    backward.dweight = kAbsent;
    CheckEachSubset(test, kBackward(backward), {"weight", "bias", "dbias"});
    backward.dscale = kAbsent;
    CheckEachSubset(test, kBackward(backward), {"weight", "scale", "dbias"});
  }
}

// The modulations' gradients start as NaN, so adding to them too would show.
TEST_P(ModulatedLayerNorm, TakesEachSubsetOfGradientsOverwrittenOrAddedTo) {
  for (const Shape& shape : {Shape{2, 5, 64}, {3, 2, 1283}}) {
    for (const bool accumulate : {false, true}) {
      OpTester test = MakeTester({.sample_rank = 1});
      BackwardArgs args = WithModulationGradients(test, DrawBackward(test, kBF16, shape));
      args.accumulate = accumulate;
      args.dweight = test.ParameterGradient(kBF16, {shape.back()}, accumulate);
      args.dbias = test.ParameterGradient(kBF16, {shape.back()}, accumulate);
      CheckEachSubset(test, kBackward(args), {"dx", "dweight", "dbias", "dscale", "dshift"});
    }
  }
}

}  // namespace
}  // namespace stepfuse::test
