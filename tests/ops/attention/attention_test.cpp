#include "ops/attention/row_reference.h"
#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_multi_token_attention_forward_args;
using BackwardArgs = stepfuse_multi_token_attention_backward_args;

Refs Softmax(const Values& x) {
  const double lse = LogSumExp(x);
  Refs y;
  for (const double value : x) y.emplace_back(std::exp(value - lse));
  return y;
}

// Calls visit(output index, input index, weight index) for each product in an output that the mask
// leaves.
template <typename Args, typename Visit>
void ForEachProduct(const Args& args, const Tensor& input, const Tensor& output,
                    const Visit& visit) {
  const int64_t length = Width(input), size = Width(output), outs = output.shape[1];
  const int64_t ins = args.weight.shape[1], height = args.weight.shape[2];
  const int64_t width = args.weight.shape[3];
  ForEachVisibleRow(output, true, [&](int64_t first, int64_t end) {
    const int64_t line = first / size, sample = line / size / outs, out = line / size % outs;
    const int64_t first_plane = sample * input.shape[1] + out / (outs / args.groups) * ins;
    for (int64_t tap = 0; tap < ins * height * width; ++tap) {
      const int64_t plane = first_plane + tap / width / height;
      const int64_t row = line % size * args.stride_height - args.padding_height +
                          tap / width % height * args.dilation_height;
      if (row < 0 || row >= length) continue;
      int64_t column = tap % width * args.dilation_width - args.padding_width;
      for (int64_t i = first; i < end; ++i, column += args.stride_width) {
        if (column < 0 || column >= length) continue;
        visit(i, (plane * length + row) * length + column, out * ins * height * width + tap);
      }
    }
  });
}

Refs Rounded(Dtype dtype, Refs values) {
  for (Ref& value : values) value = Round(dtype, value);
  return values;
}

void VerifyForward(OpTester& test, const ForwardArgs& args) {
  const Values scores = test.Before(args.scores);
  Refs probabilities(scores.size());
  ForEachVisibleRow(args.scores, true, [&](int64_t first, int64_t end) {
    const Values row(scores.begin() + first, scores.begin() + end);
    const Refs result = args.sparse ? SparsemaxOf(row) : Softmax(row);
    std::copy(result.begin(), result.end(), probabilities.begin() + first);
  });
  test.ExpectClose(args.probabilities, probabilities);

  const int64_t outs = args.y.shape[1], plane = Width(args.y) * Width(args.y);
  const Values weight = test.Before(args.weight);
  const Values bias = test.BeforeOr(args.bias, outs, 0);
  const auto convolved = [&](const Refs& x) {
    Refs y(Count(args.y));
    ForEachVisibleRow(args.y, true, [&](int64_t first, int64_t end) {
      std::fill(y.begin() + first, y.begin() + end, bias[first / plane % outs]);
    });
    ForEachProduct(args, args.scores, args.y,
                   [&](int64_t out, int64_t in, int64_t tap) { y[out] += weight[tap] * x[in]; });
    return y;
  };
  // Where the rounded probabilities can be seen, each element of y has a bound.
  if (IsGiven(args.probabilities)) {
    return test.ExpectClose(args.y, convolved(AsRefs(test.After(args.probabilities))));
  }
  const Dtype dtype = args.y.dtype;
  test.ExpectClose(args.y, convolved(probabilities),
                   dtype == kF32 ? Refs{} : convolved(Rounded(dtype, probabilities)));
}

void VerifyBackward(OpTester& test, const BackwardArgs& args) {
  const int64_t outs = args.dy.shape[1], plane = Width(args.dy) * Width(args.dy);
  const Values dy = test.Before(args.dy);
  const Values p = test.Before(args.probabilities);
  const Values weight = test.Before(args.weight);
  Refs dp(p.size());
  Refs dweight = test.StartOfSum(args.dweight, Count(args.weight), args.accumulate);
  Refs dbias = test.StartOfSum(args.dbias, outs, args.accumulate);
  ForEachVisibleRow(args.dy, true, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) dbias[first / plane % outs] += dy[i];
  });
  ForEachProduct(args, args.probabilities, args.dy, [&](int64_t out, int64_t in, int64_t tap) {
    dp[in] += dy[out] * weight[tap];
    dweight[tap] += dy[out] * p[in];
  });
  test.ExpectClose(args.dweight, dweight);
  test.ExpectClose(args.dbias, dbias);

  // Both take a weighted mean from the gradient: by the probabilities, or evenly over the support.
  const auto dscores_from = [&](const Refs& gradient) {
    Refs dscores(p.size());
    ForEachVisibleRow(args.probabilities, true, [&](int64_t first, int64_t end) {
      const auto share = [&](int64_t i) { return args.sparse && p[i] > 0 ? 1 : p[i]; };
      Ref sum;
      double support = 0;
      for (int64_t i = first; i < end; ++i) {
        sum += share(i) * gradient[i];
        support += share(i);
      }
      const Ref mean = args.sparse ? sum / support : sum;
      for (int64_t i = first; i < end; ++i) dscores[i] = share(i) * (gradient[i] - mean);
    });
    return dscores;
  };
  const Dtype dtype = args.dy.dtype;
  test.ExpectClose(args.dscores, dscores_from(dp),
                   dtype == kF32 ? Refs{} : dscores_from(Rounded(dtype, dp)));
}

#define GEOMETRY_FIELDS                                                                    \
  OPTION(sparse, 0), OPTION(groups, 1), OPTION(stride_height, 1), OPTION(stride_width, 1), \
      OPTION(padding_height, 0), OPTION(padding_width, 0), OPTION(dilation_height, 1),     \
      OPTION(dilation_width, 1)

const auto kForward =
    OPERATOR(multi_token_attention_forward, VerifyForward, INPUT(scores), INPUT(weight),
             INPUT(bias), OUTPUT(y), OUTPUT(probabilities), GEOMETRY_FIELDS);

const auto kBackward = OPERATOR(
    multi_token_attention_backward, VerifyBackward, INPUT(dy), INPUT(probabilities), INPUT(weight),
    OUTPUT(dscores), OUTPUT(dweight), OUTPUT(dbias), GEOMETRY_FIELDS, OPTION(accumulate, 0));

struct Axis {
  int64_t taps = 3;
  int64_t padding = 1;
  int64_t stride = 1;
  int64_t dilation = 1;

  int64_t Outputs(int64_t length) const {
    const int64_t last_start = length + 2 * padding - dilation * (taps - 1) - 1;
    return last_start < 0 ? 0 : last_start / stride + 1;
  }
};

struct Filter {
  int64_t groups = 1;
  int64_t ins = 1;  // in each group
  int64_t outs = 1;
  Axis down{};
  Axis across{};
};

ForwardArgs WithGeometry(const Filter& filter) {
  ForwardArgs args = kForward.Defaults();
  args.groups = filter.groups;
  args.stride_height = filter.down.stride;
  args.stride_width = filter.across.stride;
  args.padding_height = filter.down.padding;
  args.padding_width = filter.across.padding;
  args.dilation_height = filter.down.dilation;
  args.dilation_width = filter.across.dilation;
  return args;
}

ForwardArgs DrawForward(OpTester& test, Dtype dtype, int64_t batch, int64_t length,
                        const Filter& filter) {
  Random& random = test.random();
  const int64_t outs = filter.groups * filter.outs, size = filter.down.Outputs(length);
  ForwardArgs args = WithGeometry(filter);
  args.sparse = random.Chance(0.3);
  // Sparsemax keeps many entries only if they are close.
  args.scores = test.Normal(dtype, {batch, filter.groups * filter.ins, length, length}, 0,
                            args.sparse ? 0.05 : 1, Layout::kDense);
  args.weight =
      test.Normal(random.ParameterDtype(dtype),
                  {outs, filter.ins, filter.down.taps, filter.across.taps}, 0, 1, Layout::kDense);
  if (test.Gives()) args.bias = test.Normal(random.ParameterDtype(dtype), {outs}, 0, 0.1);
  args.y = test.Output(dtype, {batch, outs, size, size}, Layout::kDense);
  if (test.Gives(0.8)) args.probabilities = test.OutputOver({args.scores}, Layout::kDense);
  return args;
}

BackwardArgs DrawBackward(OpTester& test, const ForwardArgs& forward) {
  const Dtype dtype = forward.y.dtype;
  BackwardArgs args = kBackward.From(kForward(forward));
  args.dy = test.Normal(dtype, ShapeOf(forward.y), 0.05, 0.25, Layout::kDense);
  args.accumulate = test.random().Chance();
  const auto gradient = [&](const Shape& shape) {
    const Dtype own = test.random().ParameterDtype(dtype);
    return args.accumulate ? test.Normal(own, shape, 0, 1, Layout::kDense)
                           : test.Output(own, shape, Layout::kDense);
  };
  if (test.Gives()) args.dscores = test.OutputLike(forward.scores, Layout::kDense);
  if (test.Gives()) args.dweight = gradient(ShapeOf(args.weight));
  if (test.Gives()) args.dbias = gradient({args.weight.shape[0]});
  return args;
}

// Whatever lies beyond the diagonal of scores and dy must not matter, so it is NaN.
void CheckBothDirections(OpTester& test, Dtype dtype, int64_t batch, int64_t length,
                         const Filter& filter) {
  const ForwardArgs forward = DrawForward(test, dtype, batch, length, filter);
  PutNanBehindMask(test, forward.scores);
  test.Check(kForward(forward));
  if (!IsGiven(forward.probabilities)) return;
  const BackwardArgs backward = DrawBackward(test, forward);
  PutNanBehindMask(test, backward.dy);
  test.Check(kBackward(backward));
}

Filter DrawFilter(Random& random, int64_t length) {
  const bool is_plain = random.Chance(0.7);
  const auto draw_axis = [&](int64_t most_taps) {
    const int64_t taps = random.Magnitude(most_taps);
    return Axis{taps, random.Chance() ? taps / 2 : random.Between(0, taps),
                is_plain ? 1 : random.Between(1, 3), is_plain ? 1 : random.Between(1, 3)};
  };
  Filter filter{random.OneOf({1, 1, 2}), random.OneOf({1, 1, 2, 3}), random.OneOf({1, 1, 2, 3, 5})};
  do {
    filter.down = draw_axis(8);
    filter.across = draw_axis(14);
  } while (filter.down.Outputs(length) == 0 ||
           filter.down.Outputs(length) != filter.across.Outputs(length));
  return filter;
}

// The width is the length, and the rows are samples for as long as that stays cheap.
void ExerciseAttention(OpTester& test, Dtype dtype, const Shape& shape) {
  const int64_t length = shape.back();
  const int64_t batch = std::min(Count(Leading(shape)), 1 + 5000 / (length * length));
  CheckBothDirections(test, dtype, batch, length, DrawFilter(test.random(), length));
}

TEST_OPERATOR(MultiTokenAttention, ExerciseAttention, 136);

// Each width and channel block that the tiled kernels are compiled for, whole and in part.
constexpr Filter kTiledFilters[] = {{1, 2, 4, {3, 1}, {3, 1}},   {2, 1, 1, {3, 1}, {3, 1}},
                                    {1, 1, 3, {5, 2}, {7, 3}},   {1, 1, 2, {7, 3}, {5, 2}},
                                    {2, 1, 1, {5, 2}, {11, 5}},  {1, 3, 3, {1, 0}, {9, 4}},
                                    {1, 1, 1, {13, 6}, {15, 7}}, {1, 1, 5, {2, 1}, {4, 2}},
                                    {1, 1, 1, {3, 0}, {3, 0}},   {1, 1, 1, {1, 4}, {1, 4}}};

// Long enough for tiles that touch no edge, with rows that are aligned and rows that are not.
void SweepTiledFilters(Device& device, Dtype dtype) {
  uint64_t seed = 100 * dtype;
  for (const Filter& filter : kTiledFilters) {
    for (const int64_t length : {328, 141}) {
      ++seed;
      OpTester test(device, {.seed = seed, .workspace_share = seed % 3 == 0 ? 0.0 : 1.0});
      CheckBothDirections(test, dtype, length < 200 ? 2 : 1, length, filter);
    }
  }
}

TEST_P(MultiTokenAttention, TakesEachTiledFilter) { SweepTiledFilters(device(), kBF16); }

TEST_P(MultiTokenAttention, TakesEachTiledFilterInALargerRangeOfDtypes) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all dtypes";
  for (const Dtype dtype : {kF32, kF16}) SweepTiledFilters(device(), dtype);
}

TEST_P(MultiTokenAttention, TakesStridesAndDilationsThatDifferByAxis) {
  uint64_t seed = 0;
  for (const Filter& filter : {Filter{2, 2, 3, {3, 1, 2, 1}, {3, 2, 2, 2}},
                               {1, 2, 2, {3, 1, 2, 1}, {2, 10, 3, 1}},
                               {3, 1, 1, {3, 3, 1, 3}, {5, 2, 1, 1}},
                               {1, 1, 2, {1, 0, 7, 1}, {2, 0, 7, 4}}}) {
    for (const Dtype dtype : kFloatDtypes) {
      OpTester test = MakeTester({.seed = ++seed});
      CheckBothDirections(test, dtype, 2, 40, filter);
    }
  }
}

TEST_P(MultiTokenAttention, TakesALargeLength) {
  OpTester test = MakeTester({.workspace_share = 0});
  CheckBothDirections(test, kBF16, 1, 1096, {1, 1, 1});
}

// More planes than a grid has blocks in its second dimension.
TEST_P(MultiTokenAttention, TakesALargeBatch) {
  for (const Axis& axis : {Axis{3, 1}, {3, 1, 2}}) {
    OpTester test = MakeTester();
    CheckBothDirections(test, kF32, 70000, 2, {1, 1, 1, axis, axis});
  }
}

TEST_P(MultiTokenAttention, TakesScoresThatAreOnlyPadding) {
  OpTester test = MakeTester();
  CheckBothDirections(test, kBF16, 2, 0, {1, 2, 2, {3, 2}, {3, 2}});
}

TEST_P(MultiTokenAttention, GivesAnySetOfGradients) {
  for (uint64_t wanted = 0; wanted < 16; ++wanted) {
    OpTester test = MakeTester({.seed = wanted, .workspace_share = 0});
    const Axis axis{3, 1, (wanted & 8) == 0 ? 1 : 2};
    const Filter filter{2, 2, 3, axis, axis};
    const ForwardArgs forward = DrawForward(test, kBF16, 2, 24, filter);
    test.Check(kForward(forward));
    BackwardArgs args = DrawBackward(test, forward);
    if ((wanted & 1) == 0) args.dscores = kAbsent;
    if ((wanted & 2) == 0) args.dweight = kAbsent;
    if ((wanted & 4) == 0) args.dbias = kAbsent;
    test.Check(kBackward(args));
  }
}

// Rows of equal scores give 1, 1/2 and 1/3, and the one tap reads the row below.
TEST_P(MultiTokenAttention, CorrelatesAndMasksWithOrWithoutProbabilities) {
  for (const bool keeps : {false, true}) {
    OpTester test = MakeTester();
    ForwardArgs args = WithGeometry({});
    args.scores = test.Input(kF32, {1, 1, 3, 3}, {7});
    args.weight = test.Input(kF32, {1, 1, 3, 3}, {0, 0, 0, 0, 0, 0, 0, 6, 0});
    args.bias = test.Input(kF32, {1}, {10});
    args.y = test.OutputLike(args.scores);
    if (keeps) args.probabilities = args.scores;
    test.Check(kForward(args));
    test.ExpectValues(args.y, {13, 0, 0, 12, 12, 0, 10, 10, 10}, 1e-5);
  }
}

TEST_P(MultiTokenAttention, RefusesBadArguments) {
  OpTester test = MakeTester();
  const Filter filter{2, 2, 3};
  const ForwardArgs args = DrawForward(test, kBF16, 2, 8, filter);
  EXPECT_INVALID(test, kForward, args, scores, test.Normal(kBF16, {2, 4, 7, 8}));
  EXPECT_INVALID(test, kForward, args, scores, test.Normal(kBF16, {4, 8, 8}));
  EXPECT_INVALID(test, kForward, args, weight, kAbsent);
  EXPECT_INVALID(test, kForward, args, weight, test.Normal(kBF16, {6, 4, 3, 3}));
  EXPECT_INVALID(test, kForward, args, weight, test.Normal(kBF16, {6, 2, 3, 5}));
  EXPECT_INVALID(test, kForward, args, weight, test.Normal(kBF16, {6, 2, 11, 11}));
  EXPECT_INVALID(test, kForward, args, weight, test.Normal(kBF16, {6, 2, 0, 0}));
  EXPECT_INVALID(test, kForward, args, bias, test.Normal(kBF16, {4}));
  EXPECT_INVALID(test, kForward, args, y, kAbsent);
  EXPECT_INVALID(test, kForward, args, groups, 0);
  EXPECT_INVALID(test, kForward, args, groups, 4);
  EXPECT_INVALID(test, kForward, args, stride_height, 0);
  EXPECT_INVALID(test, kForward, args, padding_width, -1);
  EXPECT_INVALID(test, kForward, args, padding_width, 2);
  EXPECT_INVALID(test, kForward, args, dilation_width, int64_t{1} << 40);
  EXPECT_INVALID(test, kForward, args, sparse, 2);
  EXPECT_UNSUPPORTED(test, kForward, args, scores, Transposed(args.scores));
  EXPECT_UNSUPPORTED(test, kForward, args, y, Slice(test.Output(kBF16, {2, 6, 8, 16}), 3, 0, 8));

  const BackwardArgs backward = DrawBackward(test, args);
  EXPECT_INVALID(test, kBackward, backward, probabilities, kAbsent);
  EXPECT_INVALID(test, kBackward, backward, dy, args.scores);
  EXPECT_INVALID(test, kBackward, backward, dscores, backward.probabilities);
  EXPECT_INVALID(test, kBackward, backward, dbias, test.Output(kF32, {4}));
}

TEST_P(MultiTokenAttention, ReachesTheLastSamplesOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  OpTester test = MakeTester({.batch_rows = 131080});
  const Filter filter{1, 1, 1};
  const ForwardArgs forward = DrawForward(test, kBF16, kTailRows, 128, filter);
  test.Check(kForward(forward));
  test.Check(kBackward(DrawBackward(test, forward)));
}

}  // namespace
}  // namespace stepfuse::test
