#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_group_norm_forward_args;
using BackwardArgs = stepfuse_group_norm_backward_args;

// Values are read in row-major order, where a group is one run of elements in either layout.
struct Groups {
  Groups(const Shape& shape, int64_t groups)
      : count(shape[0] * groups),
        channels(shape[1]),
        positions(Count(Shape(shape.begin() + 2, shape.end()))),
        size(channels / groups * positions) {}

  int64_t ChannelOf(int64_t element) const { return element / positions % channels; }

  int64_t count;  // in the whole batch
  int64_t channels;
  int64_t positions;
  int64_t size;
};

void VerifyForward(OpTester& test, const ForwardArgs& args) {
  const Groups groups(ShapeOf(args.x), args.groups);
  const Values x = test.Before(args.x);
  const Values weight = test.BeforeOr(args.weight, groups.channels, 1);
  const Values bias = test.BeforeOr(args.bias, groups.channels, 0);
  Refs y(x.size()), means(groups.count, kUnspecified), rstds(groups.count, kUnspecified);
  for (int64_t first = 0; first < std::ssize(x); first += groups.size) {
    const int64_t end = first + groups.size;
    Ref sum;
    for (int64_t i = first; i < end; ++i) sum += x[i];
    const Ref mean = sum / groups.size;
    double squares = 0;
    for (int64_t i = first; i < end; ++i) squares += (x[i] - mean.value) * (x[i] - mean.value);
    const double rstd = 1 / std::sqrt(squares / groups.size + args.eps);
    for (int64_t i = first; i < end; ++i) {
      const int64_t channel = groups.ChannelOf(i);
      y[i] = (x[i] - mean) * rstd * weight[channel] + bias[channel];
    }
    means[first / groups.size] = mean;
    rstds[first / groups.size] = rstd;
  }
  test.ExpectClose(args.mean, means);
  test.ExpectClose(args.rstd, rstds);
  test.ExpectClose(args.y, y);
}

void VerifyBackward(OpTester& test, const BackwardArgs& args) {
  const Groups groups(ShapeOf(args.x), args.groups);
  const Values x = test.Before(args.x);
  const Values dy = test.Before(args.dy);
  const Values weight = test.BeforeOr(args.weight, groups.channels, 1);
  const Values means = test.Before(args.mean);
  const Values rstds = test.Before(args.rstd);
  Refs dx(x.size());
  Refs dweight = test.StartOfSum(args.dweight, groups.channels, args.accumulate);
  Refs dbias = test.StartOfSum(args.dbias, groups.channels, args.accumulate);
  for (int64_t group = 0; group < groups.count; ++group) {
    const int64_t first = group * groups.size;
    const auto h = [&](int64_t i) { return (Ref(x[i]) - means[group]) * rstds[group]; };
    Ref sum_m, sum_mh;
    for (int64_t i = first; i < first + groups.size; ++i) {
      const int64_t channel = groups.ChannelOf(i);
      const double m = dy[i] * weight[channel];
      dx[i] = m;
      sum_m += m;
      sum_mh += m * h(i);
      dweight[channel] += dy[i] * h(i);
      dbias[channel] += dy[i];
    }
    for (int64_t i = first; i < first + groups.size; ++i) {
      dx[i] = rstds[group] * (dx[i] - (sum_m + h(i) * sum_mh) / groups.size);
    }
  }
  test.ExpectClose(args.dx, dx);
  test.ExpectClose(args.dweight, dweight);
  test.ExpectClose(args.dbias, dbias);
}

const auto kForward =
    OPERATOR(group_norm_forward, VerifyForward, INPUT(x), INPUT(weight), INPUT(bias), OUTPUT(y),
             OUTPUT(mean), OUTPUT(rstd), OPTION(groups, 1), OPTION(eps, 1e-5));

const auto kBackward =
    OPERATOR(group_norm_backward, VerifyBackward, INPUT(dy), INPUT(x), INPUT(weight), INPUT(mean),
             INPUT(rstd), OUTPUT(dx), OUTPUT(dweight), OUTPUT(dbias), OPTION(groups, 1),
             OPTION(accumulate, 0));

enum class Channels { kFirst, kLast };
constexpr Channels kBothLayouts[] = {Channels::kFirst, Channels::kLast};

struct Problem {
  Dtype dtype;
  Shape shape;
  int64_t groups;
  Channels channels = Channels::kFirst;

  // The tester makes tensors with one sample a row, and so chooses the gaps between samples.
  Shape Rows() const { return {shape[0], Count(Shape(shape.begin() + 1, shape.end()))}; }

  Tensor Unfolded(const Tensor& rows) const {
    Tensor view = WithStride(DenseView(rows.data, dtype, shape), 0, rows.strides[0]);
    if (channels == Channels::kFirst) return view;
    view.strides[1] = 1;
    for (int dim = 2; dim < view.rank; ++dim) view.strides[dim] *= shape[1];
    return view;
  }

  Tensor Statistic(OpTester& test, double mean, double deviation) const {
    return test.Normal(kF32, {shape[0], groups}, mean, deviation, Layout::kDense);
  }
};

// Each group has its own centre, so that another group's statistics will not pass.
Values DrawX(Random& random, const Problem& problem) {
  const Groups groups(problem.shape, problem.groups);
  const double deviation = random.OneOf({0.01, 1.0, 20.0});
  const Values centres = random.Normal(groups.count, 0, deviation);
  Values x = random.Normal(Count(problem.shape), 0, deviation);
  for (int64_t i = 0; i < std::ssize(x); ++i) x[i] += centres[i / groups.size];
  return x;
}

// With no parameters, and the default eps.
ForwardArgs Forward(OpTester& test, const Problem& problem, const Values& x) {
  ForwardArgs args = kForward.Defaults();
  const Tensor rows = test.Output(problem.dtype, problem.Rows());
  args.x = problem.Unfolded(rows);
  test.Write(args.x, x);
  args.y = problem.Unfolded(test.OutputOver({rows}));
  args.groups = problem.groups;
  const Shape statistics = {problem.shape[0], problem.groups};
  if (test.Gives()) args.mean = test.Output(kF32, statistics, Layout::kDense);
  if (test.Gives()) args.rstd = test.Output(kF32, statistics, Layout::kDense);
  return args;
}

ForwardArgs DrawForward(OpTester& test, const Problem& problem) {
  Random& random = test.random();
  ForwardArgs args = Forward(test, problem, DrawX(random, problem));
  const Shape channels = {problem.shape[1]};
  if (test.Gives())
    args.weight = test.Normal(random.ParameterDtype(problem.dtype), channels, 1, 0.5);
  if (test.Gives()) args.bias = test.Normal(random.ParameterDtype(problem.dtype), channels);
  args.eps = random.OneOf({args.eps, 1e-6, 0.1});
  return args;
}

// The backward pass is defined on whatever was saved, so any statistics will do.
BackwardArgs DrawBackward(OpTester& test, const Problem& problem) {
  Random& random = test.random();
  const Dtype dtype = problem.dtype;
  const Shape channels = {problem.shape[1]};
  BackwardArgs args = kBackward.Defaults();
  const Tensor x = test.Normal(dtype, problem.Rows(), 0.3, 2);
  const Tensor dy = test.Upstream(x);
  args.x = problem.Unfolded(x);
  args.dy = problem.Unfolded(dy);
  args.mean = problem.Statistic(test, 0.3, 0.5);
  args.rstd = problem.Statistic(test, 0.5, 0.05);
  args.groups = problem.groups;
  args.accumulate = random.Chance();
  if (test.Gives(0.8)) args.dx = problem.Unfolded(test.OutputOver({dy}));
  if (test.Gives(0.8)) {
    args.weight = test.Normal(random.ParameterDtype(dtype), channels, 1, 0.5);
    if (test.Gives()) args.dweight = test.ParameterGradient(dtype, channels, args.accumulate);
  }
  if (test.Gives(0.6)) args.dbias = test.ParameterGradient(dtype, channels, args.accumulate);
  return args;
}

void CheckBothDirections(OpTester& test, const Problem& problem) {
  test.Check(kForward(DrawForward(test, problem)));
  test.Release();
  test.Check(kBackward(DrawBackward(test, problem)));
  test.Release();
}

// The largest divisor of `number` up to a drawn bound.
int64_t DrawDivisor(Random& random, int64_t number, int64_t most) {
  int64_t divisor = random.Magnitude(most);
  while (number % divisor != 0) --divisor;
  return divisor;
}

// The first dimension of `shape` becomes the batch's groups and the others make up a group, so that
// a sweep of row widths is one of group sizes.
void ExerciseGroupNorm(OpTester& test, Dtype dtype, const Shape& shape) {
  Random& random = test.random();
  Shape sizes = shape.size() == 1 ? Shape{1, shape[0]} : shape;
  const int64_t groups = DrawDivisor(random, sizes[0], 32);
  const int64_t group_channels = DrawDivisor(random, sizes.back(), 64);
  sizes[0] /= groups;
  sizes.back() /= group_channels;
  if (sizes.back() == 1) sizes.pop_back();
  sizes.insert(sizes.begin() + 1, groups * group_channels);
  CheckBothDirections(
      test, {dtype, sizes, groups, random.Chance(0.3) ? Channels::kLast : Channels::kFirst});
}

TEST_ROW_OPERATOR(GroupNorm, ExerciseGroupNorm);

TEST_P(GroupNorm, TakesEachRankInBothLayouts) {
  uint64_t seed = 0;
  for (const Shape& shape : {Shape{3, 12}, {3, 12, 40}, {3, 12, 5, 8}, {3, 12, 2, 1, 7}}) {
    for (const Channels channels : kBothLayouts) {
      for (const int64_t groups : {1, 4, 12}) {
        OpTester test = MakeTester(DrawConditions(++seed));
        CheckBothDirections(test, {test.random().FloatDtype(), shape, groups, channels});
      }
    }
  }
}

TEST_P(GroupNorm, FindsASmallVarianceBesideABigMean) {
  // The first fits on a GPU's chip if its channels come first, and the second is summed in parts.
  for (const Shape& shape : {Shape{1, 2, 512}, {1, 2, 40000}}) {
    for (const Channels channels : kBothLayouts) {
      OpTester test = MakeTester();
      const ForwardArgs args = Forward(test, {kF32, shape, 1, channels}, {9999, 10001});
      test.Check(kForward(args));
      test.ExpectValues(args.y, {-0.999995, 0.999995}, 1e-4);
    }
  }
}

// The other way to cancel: measuring distances from a value that is far from the mean.
TEST_P(GroupNorm, FindsTheVarianceWhenTheFirstValueIsAnOutlier) {
  for (const Shape& shape : {Shape{8, 2, 4096}, {8, 2, 4097}, {1, 2, 40000}}) {
    for (const Channels channels : kBothLayouts) {
      OpTester test = MakeTester();
      Values x = test.random().Normal(Count(shape), 0, 1);
      for (size_t i = 0; i < x.size(); i += 2 * shape[2]) x[i] += 3000;
      test.Check(kForward(Forward(test, {kF32, shape, 1, channels}, x)));
    }
  }
}

TEST_P(GroupNorm, FindsNoVarianceInAConstantGroupFarFromZero) {
  for (const Channels channels : kBothLayouts) {
    OpTester test = MakeTester();
    const ForwardArgs args = Forward(test, {kF32, {2, 3, 1000}, 1, channels}, {10000.1});
    test.Check(kForward(args));
    test.ExpectValues(args.rstd, {1 / std::sqrt(args.eps)}, 1e-3);
  }
}

TEST_P(GroupNorm, MapsAConstantGroupToZeros) {
  for (const Channels channels : kBothLayouts) {
    OpTester test = MakeTester();
    const ForwardArgs args = Forward(test, {kF16, {2, 6, 100}, 2, channels}, {60000});
    test.Check(kForward(args));
    test.ExpectValues(args.y, {0});
  }
}

TEST_P(GroupNorm, KeepsANanWithinItsGroup) {
  for (const Channels channels : kBothLayouts) {
    OpTester test = MakeTester();
    const Problem problem{kBF16, {2, 8, 16}, 4, channels};
    Values x = DrawX(test.random(), problem);
    x[40] = kNan;
    test.AllowNan();
    test.Check(kForward(Forward(test, problem, x)));
  }
}

// On chip, the backward pass sums a channel in runs of 2 to 32 packets, which may straddle
// channels.
TEST_P(GroupNorm, TakesChannelsOfEachNumberOfPackets) {
  uint64_t seed = 0;
  for (const int64_t packets : {1, 2, 3, 4, 7, 12, 8, 24, 16, 48, 32, 33, 96}) {
    // Part of a warp, or a block whose last warp is not full.
    for (const int64_t group_channels : {1, 3, 35}) {
      OpTester test = MakeTester({.seed = ++seed, .sharing = true});
      const Dtype dtype = test.random().FloatDtype();
      CheckBothDirections(test, {dtype, {3, 3 * group_channels, packets * 16 / SizeOf(dtype)}, 3});
    }
  }
}

TEST_P(GroupNorm, TakesChannelsThatEndWithinAPacket) {
  uint64_t seed = 0;
  for (const int64_t positions : {17, 49, 63, 65, 127, 196, 257, 513}) {
    for (const int64_t group_channels : {1, 2, 35}) {
      OpTester test = MakeTester({.seed = ++seed, .sharing = true});
      CheckBothDirections(test,
                          {test.random().FloatDtype(), {3, 2 * group_channels, positions}, 2});
    }
  }
}

TEST_P(GroupNorm, TakesGroupsOfWholePacketsWhoseChannelsAreNot) {
  uint64_t seed = 0;
  for (const int64_t positions : {5, 9, 49, 196, 4225}) {
    for (const Dtype dtype : kFloatDtypes) {
      OpTester test = MakeTester({.seed = ++seed, .sharing = true});
      CheckBothDirections(test, {dtype, {2, positions == 49 ? 272 : 16, positions}, 2});
    }
  }
}

TEST_P(GroupNorm, TakesGroupsThatAClusterShares) {
  OpTester test = MakeTester();
  CheckBothDirections(test, {kBF16, {1, 10, 4128}, 2});
  CheckBothDirections(test, {kF16, {2, 7, 4999}, 1});
  CheckBothDirections(test, {kF32, {1, 32, 64, 64}, 2});
}

// A big group stays on chip only if there are enough of them to occupy the GPU.
TEST_P(GroupNorm, TakesLargeGroupsThatFillAGpu) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all sizes";
  OpTester test = MakeTester();
  CheckBothDirections(test, {kBF16, {2, 90, 128, 128}, 18});
  CheckBothDirections(test, {kF16, {2, 27, 30001}, 9});
  CheckBothDirections(test, {kF32, {1, 45, 256, 256}, 9});
}

TEST_P(GroupNorm, TakesOneSampleOfAFewLargeGroups) {
  for (const Channels channels : kBothLayouts) {
    OpTester test = MakeTester({.execution = Execution::kRepeated});
    CheckBothDirections(test, {kBF16, {1, 16, 168, 168}, 2, channels});
    CheckBothDirections(test, {kF32, {1, 2, 70001}, 2, channels});
  }
}

TEST_P(GroupNorm, TakesGroupsOfManyTilesInPlace) {
  uint64_t seed = 0;
  for (const Channels channels : kBothLayouts) {
    for (const Shape& shape : {Shape{2, 20, 2501}, {1, 16, 19001}, {1, 300, 301}}) {
      OpTester test = MakeTester({.seed = ++seed, .sharing = true});
      CheckBothDirections(test, {kF32, shape, shape[1] == 20 ? 2 : 1, channels});
    }
  }
}

// In the backward pass, each takes 60% of the tiles that Hopper holds at once.
TEST_P(GroupNorm, TakesLargeGroupsThatTakeTurnsOnChip) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all sizes";
  OpTester test = MakeTester({.sharing = true});
  CheckBothDirections(test, {kF32, {1, 8, 500001}, 2});
}

TEST_P(GroupNorm, TakesALargeGroupThatNoGpuHoldsOnChip) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all sizes";
  for (const Channels channels : kBothLayouts) {
    OpTester test = MakeTester({.sharing = true});
    CheckBothDirections(test, {kF32, {1, 8, 700001}, 1, channels});
  }
}

TEST_P(GroupNorm, TakesChannelsLastTilesThatOverflowSharedMemory) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all sizes";
  OpTester test = MakeTester();
  CheckBothDirections(test, {kBF16, {1, 8, 70001}, 2, Channels::kLast});
}

// In packets and in elements. This takes minutes under racecheck.
TEST_P(GroupNorm, TakesLargeOverflowingTilesInPlace) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all sizes";
  OpTester test = MakeTester({.sharing = true});
  CheckBothDirections(test, {kBF16, {1, 64, 70001}, 4, Channels::kLast});
  CheckBothDirections(test, {kF32, {1, 30, 70001}, 3, Channels::kLast});
}

TEST_P(GroupNorm, TakesAnyNumberOfChannelsLast) {
  uint64_t seed = 0;
  for (const int64_t channels : {2, 3, 4, 8, 12, 24, 35, 64, 132, 256, 264}) {
    // One part of the positions, and several.
    for (const int64_t positions : {int64_t{5}, std::max<int64_t>(70000 / channels, 530)}) {
      OpTester test = MakeTester({.seed = ++seed, .sharing = true});
      const Dtype dtype = channels % 8 == 0 && positions > 5 ? kBF16 : test.random().FloatDtype();
      const int64_t groups = DrawDivisor(test.random(), channels, channels);
      CheckBothDirections(test, {dtype, {2, channels, positions}, groups, Channels::kLast});
    }
  }
}

// Gaps keep a group off chip, and their alignment decides the size of the tiles' loads.
TEST_P(GroupNorm, TakesGapsBetweenSamples) {
  uint64_t seed = 0;
  for (const Placement placement : {Placement::kPadded, Placement::kScattered}) {
    for (const Shape& shape : {Shape{20, 8, 8}, {3, 40, 36}, {3, 8, 256}, {2, 4, 8200}}) {
      for (const Channels channels : kBothLayouts) {
        OpTester test = MakeTester({.seed = ++seed, .sharing = true, .placement = placement});
        CheckBothDirections(test, {test.random().FloatDtype(), shape, 2, channels});
      }
    }
  }
}

TEST_P(GroupNorm, GivesEachGradientWithoutTheOthers) {
  for (const Channels channels : kBothLayouts) {
    OpTester test = MakeTester();
    const BackwardArgs all = DrawBackward(test, {kBF16, {3, 8, 64}, 2, channels});
    for (int wanted = 0; wanted < 8; ++wanted) {
      BackwardArgs args = all;
      if ((wanted & 1) == 0) args.dx = kAbsent;
      if ((wanted & 2) == 0) args.dweight = kAbsent;
      if ((wanted & 4) == 0) args.dbias = kAbsent;
      test.Check(kBackward(args));
    }
  }
}

// More samples than a grid has blocks in its second dimension.
TEST_P(GroupNorm, TakesALargeBatch) {
  OpTester test = MakeTester();
  CheckBothDirections(test, {kF32, {70000, 4, 8}, 2});
  CheckBothDirections(test, {kBF16, {70000, 4, 2}, 2, Channels::kLast});
}

TEST_P(GroupNorm, RefusesBadArguments) {
  OpTester test = MakeTester();
  const Problem problem{kBF16, {2, 6, 4, 4}, 3};
  const Problem channels_last{kBF16, problem.shape, 3, Channels::kLast};
  const Tensor other_layout = channels_last.Unfolded(test.Normal(kBF16, problem.Rows()));
  const Tensor gaps_in_samples = Slice(test.Normal(kBF16, {2, 6, 4, 8}), 3, 0, 4);

  const ForwardArgs forward = DrawForward(test, problem);
  EXPECT_INVALID(test, kForward, forward, x, kAbsent);
  EXPECT_INVALID(test, kForward, forward, x, test.Normal(kBF16, {6}));
  EXPECT_INVALID(test, kForward, forward, y, kAbsent);
  EXPECT_INVALID(test, kForward, forward, y, WithDtype(forward.y, kF16));
  EXPECT_INVALID(test, kForward, forward, weight, WithDtype(forward.weight, kF16));
  EXPECT_INVALID(test, kForward, forward, bias, WithDtype(forward.bias, kF16));
  EXPECT_INVALID(test, kForward, forward, mean, WithDtype(forward.mean, kBF16));
  EXPECT_INVALID(test, kForward, forward, rstd, forward.mean);
  for (const int64_t groups : {-1, 0, 4, 12})
    EXPECT_INVALID(test, kForward, forward, groups, groups);
  EXPECT_INVALID(test, kForward, forward, eps, -1);
  EXPECT_INVALID(test, kForward, forward, eps, kNan);
  EXPECT_UNSUPPORTED(test, kForward, forward, x, gaps_in_samples);
  EXPECT_UNSUPPORTED(test, kForward, forward, x, Transposed(forward.x));
  EXPECT_UNSUPPORTED(test, kForward, forward, y, other_layout);

  const BackwardArgs backward = DrawBackward(test, problem);
  EXPECT_INVALID(test, kBackward, backward, dy, kAbsent);
  EXPECT_INVALID(test, kBackward, backward, mean, kAbsent);
  EXPECT_INVALID(test, kBackward, backward, rstd, kAbsent);
  EXPECT_INVALID(test, kBackward, backward, weight, kAbsent);
  EXPECT_INVALID(test, kBackward, backward, dx, backward.x);
  EXPECT_INVALID(test, kBackward, backward, dbias, backward.dweight);
  EXPECT_INVALID(test, kBackward, backward, accumulate, 2);
  EXPECT_UNSUPPORTED(test, kBackward, backward, dy, other_layout);
}

TEST_P(GroupNorm, ReachesTheLastSamplesOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  OpTester test = MakeTester({.batch_rows = 65544});
  for (const Channels channels : kBothLayouts) {
    CheckBothDirections(test, {kBF16, {kTailRows, 32, 1024}, 4, channels});
  }
  // With an odd number of positions, the backward pass takes the tiles with channels first.
  CheckBothDirections(test, {kBF16, {kTailRows, 32, 1025}, 4});
}

}  // namespace
}  // namespace stepfuse::test
