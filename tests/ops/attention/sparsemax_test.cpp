#include "ops/attention/row_reference.h"
#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_sparsemax_forward_args;
using BackwardArgs = stepfuse_sparsemax_backward_args;

void VerifyForward(OpTester& test, const ForwardArgs& args) {
  const Values x = test.Before(args.x);
  Refs y;
  ForEachVisibleRow(args.x, args.causal, [&](int64_t first, int64_t end) {
    Values row(Width(args.x), -kInfinity);
    std::copy(x.begin() + first, x.begin() + end, row.begin());
    const Refs result = SparsemaxOf(row);
    y.insert(y.end(), result.begin(), result.end());
  });
  test.ExpectClose(args.y, y);
}

void VerifyBackward(OpTester& test, const BackwardArgs& args) {
  const int64_t width = Width(args.y);
  const Values y = test.Before(args.y);
  const Values dy = test.Before(args.dy);
  Refs dx(y.size());
  for (int64_t first = 0; first < std::ssize(y); first += width) {
    Ref sum;
    int64_t count = 0;
    for (int64_t i = first; i < first + width; ++i) {
      if (y[i] > 0) sum += dy[i], ++count;
    }
    for (int64_t i = first; i < first + width; ++i) {
      if (y[i] > 0) dx[i] = dy[i] - sum / count;
      if (std::isnan(y[i])) dx[i] = kNan;
    }
  }
  test.ExpectClose(args.dx, dx);
}

const auto kForward =
    OPERATOR(sparsemax_forward, VerifyForward, INPUT(x), OUTPUT(y), OPTION(causal, 0));

const auto kBackward =
    OPERATOR(sparsemax_backward, VerifyBackward, INPUT(dy), INPUT(y), OUTPUT(dx));

ForwardArgs Forward(OpTester& test, const Tensor& x, bool causal = false) {
  ForwardArgs args = kForward.Defaults();
  args.x = x;
  args.y = test.OutputOver({x});
  args.causal = causal;
  return args;
}

BackwardArgs Backward(OpTester& test, const Tensor& y) {
  BackwardArgs args = kBackward.Defaults();
  args.y = y;
  args.dy = test.Upstream(y);
  if (test.Gives(0.95)) args.dx = test.OutputOver({args.dy, y});
  return args;
}

void CheckBothDirections(OpTester& test, const ForwardArgs& forward) {
  test.Check(kForward(forward));
  test.Check(kBackward(Backward(test, forward.y)));
}

// The support runs from one entry of a row to most of them.
void ExerciseSparsemax(OpTester& test, Dtype dtype, const Shape& shape) {
  Random& random = test.random();
  const double deviation = random.OneOf({1.0 / shape.back(), 0.01, 0.3, 3.0});
  const Tensor x = test.Normal(dtype, shape, random.OneOf({-5, 0, 1}) * deviation, deviation);
  CheckBothDirections(test, Forward(test, x, DrawCausal(random, shape)));
}

TEST_ROW_OPERATOR(Sparsemax, ExerciseSparsemax);

// On a GPU: part of a warp, a warp, a block and a cluster.
constexpr int64_t kWidths[] = {5, 128, 1023, 4096, 70001};
constexpr int64_t kVocabulary = 151936;

TEST_P(Sparsemax, MatchesAWorkedExample) {
  OpTester test = MakeTester();
  const ForwardArgs forward = Forward(test, test.Input(kF32, {5}, {0.5, -2, 1, 0.25, -kInfinity}));
  test.Check(kForward(forward));
  test.ExpectValues(forward.y, {0.25, 0, 0.75, 0, 0}, 1e-6);

  test.Write(forward.y, {0.25, 0, 0.75, 0, 0});
  const BackwardArgs backward = Backward(test, forward.y);
  test.Write(backward.dy, {1, 2, 4, 8, 16});
  test.Check(kBackward(backward));
  test.ExpectValues(backward.dx, {-1.5, 0, 1.5, 0, 0});
}

// The error bound grows with the entries, so it alone would let any answer pass here.
TEST_P(Sparsemax, SharesEvenlyAmongTheHighestEntriesOfAnySize) {
  for (const int64_t width : {1, 6, 128, 4096, 20000}) {
    for (const double top : {0.0, 1.0, 3.0, 1e9, -1e9, 3e38, -3e38}) {
      for (const Dtype dtype : {kF32, kBF16}) {
        OpTester test = MakeTester();
        const ForwardArgs args = Forward(test, test.Input(dtype, {2, width}, {top}));
        test.Check(kForward(args));
        test.ExpectClose(args.y, Refs(2 * width, 1.0 / width));
        if (width == 1) continue;
        test.Write(args.x, {top, -3.3e38});
        test.Check(kForward(args));
        test.ExpectValues(args.y, {Round(dtype, 2.0 / width), 0}, kRelativeError / width);
      }
    }
  }
}

TEST_P(Sparsemax, TakesFlatRowsNearZero) {
  for (const int64_t width : kWidths) {
    for (const double value : {-0.3, 1e-3, 1.0, 2.0}) {
      OpTester test = MakeTester();
      CheckBothDirections(test, Forward(test, test.Input(kF32, {width}, {value})));
    }
  }
}

TEST_P(Sparsemax, IgnoresAShiftOfTheWholeRow) {
  for (const int64_t width : kWidths) {
    OpTester test = MakeTester();
    // Multiples of 1/64, which fp32 still holds after the shift.
    Values x = test.random().Integers(width, -200, 0);
    for (double& value : x) value /= 64;
    const Refs y = SparsemaxOf(x);
    for (double& value : x) value += 1e5;
    const ForwardArgs args = Forward(test, test.Input(kF32, {width}, x));
    test.Check(kForward(args));
    test.ExpectClose(args.y, y);
  }
}

// With few distinct values, many entries lie at the threshold or next to it.
TEST_P(Sparsemax, TakesTies) {
  uint64_t seed = 0;
  for (const int64_t width : kWidths) {
    for (const double step : {1.0, 0x1p-4, 0x1p-12}) {
      OpTester test = MakeTester({.seed = ++seed});
      Values x = test.random().Integers(2 * width, -3, 0);
      for (double& value : x) value *= step;
      // In this row the threshold is 0 itself.
      x[width / 2] = 1;
      CheckBothDirections(test, Forward(test, test.Input(kFloatDtypes[seed % 3], {2, width}, x)));
    }
  }
}

// Below 1, the entry leaves each zero a share that is tiny beside it.
TEST_P(Sparsemax, TakesOneHighEntryInALargeRowOfZeros) {
  for (const double high : {0.0, 0.01, 0.5, 0.9375, 1.0, 30.0}) {
    for (const Dtype dtype : kFloatDtypes) {
      OpTester test = MakeTester();
      Values x(2 * kVocabulary, 0);
      x.front() = x.back() = high;
      CheckBothDirections(test, Forward(test, test.Input(dtype, {2, kVocabulary}, x)));
    }
  }
}

// A search for the threshold ends at once in some rows, and drops few entries a step in others.
// Rows that share a warp or a block must not wait for, or stop with, one another.
TEST_P(Sparsemax, TakesNeighbouringRowsOfUnlikeDifficulty) {
  for (const int64_t width : {8, 24, 100, 256, 1000, 5000, 40000}) {
    OpTester test = MakeTester();
    const int64_t rows = width <= 1000 ? 37 : 6;
    Values x = test.random().Normal(rows * width, 0, 1);
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      const double place = static_cast<double>(i % width) / width;
      const double kinds[] = {0,      std::pow(place, 8), 100 * x[i], -std::pow(0.5, 24 * place),
                              -place, 0.01 * x[i]};
      x[i] = kinds[i / width % std::ssize(kinds)];
    }
    CheckBothDirections(test, Forward(test, test.Input(kF32, {rows, width}, x)));
  }
}

TEST_P(Sparsemax, GivesZeroForMinusInfinity) {
  for (const int64_t width : kWidths) {
    OpTester test = MakeTester();
    Values x = test.random().Normal(3 * width, 0, 0.05);
    for (int64_t i = 0; i < width; i += 2) x[i] = -kInfinity;
    // Only the first entry of one row is left, and only the last of the next.
    std::fill(x.begin() + width + 1, x.end() - 1, -kInfinity);
    CheckBothDirections(test, Forward(test, test.Input(kF16, {3, width}, x)));
  }
}

TEST_P(Sparsemax, GivesNanOnlyInRowsThatHaveNoDistribution) {
  for (const int64_t width : kWidths) {
    for (const bool causal : {false, true}) {
      OpTester test = MakeTester();
      Values x = test.random().Normal(5 * width, 0, 1);
      std::fill_n(x.begin(), width, -kInfinity);
      x[width + 1] = kInfinity;
      x[3 * width + width / 2] = kNan;
      test.AllowNan();
      CheckBothDirections(test, Forward(test, test.Input(kBF16, {5, width}, x), causal));
    }
  }
}

TEST_P(Sparsemax, NeverReadsWhatTheCausalMaskHides) {
  uint64_t seed = 0;
  for (const Shape& shape : {Shape{2, 3, 64, 64}, {2, 5, 37}, {130, 1024}, {3, 40000}}) {
    OpTester test = MakeTester({.seed = ++seed});
    const ForwardArgs args =
        Forward(test, test.Normal(kFloatDtypes[seed % 3], shape, -1, 0.1), true);
    PutNanBehindMask(test, args.x);
    CheckBothDirections(test, args);
  }
}

TEST_P(Sparsemax, IgnoresTheUpstreamGradientOutsideTheSupport) {
  for (const int64_t width : kWidths) {
    OpTester test = MakeTester();
    const BackwardArgs args = Backward(test, test.Input(kBF16, {2, width}, {0.25, 0, 0, 1e-30}));
    test.Write(args.dy, {1, kNan, kInfinity, -3});
    test.Check(kBackward(args));
    // Every entry of a wide row can round to 0.
    test.Write(args.y, {0});
    test.Check(kBackward(args));
  }
}

TEST_P(Sparsemax, RefusesBadArguments) {
  OpTester test = MakeTester();
  const ForwardArgs args = Forward(test, test.Normal(kF32, {8, 4}));
  EXPECT_INVALID(test, kForward, args, causal, 1);
  EXPECT_INVALID(test, kForward, args, y, kAbsent);
  EXPECT_INVALID(test, kForward, args, y, WithDtype(args.y, kBF16));
  EXPECT_UNSUPPORTED(test, kForward, args, x, Transposed(test.Normal(kF32, {4, 8})));
  EXPECT_INVALID(test, kBackward, Backward(test, args.y), dy, kAbsent);
}

TEST_P(Sparsemax, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  OpTester test = MakeTester({.batch_rows = 14136});
  CheckBothDirections(test, Forward(test, test.Normal(kBF16, {kTailRows, kVocabulary})));
}

}  // namespace
}  // namespace stepfuse::test
