#include "ops/attention/row_reference.h"
#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_softmax_forward_args;
using BackwardArgs = stepfuse_softmax_backward_args;

void VerifyForward(OpTester& test, const ForwardArgs& args) {
  const int64_t width = Width(args.x);
  const Values x = test.Before(args.x);
  Refs y(x.size());
  ForEachVisibleRow(args.x, args.causal, [&](int64_t first, int64_t end) {
    Values z(width, -kInfinity);
    for (int64_t i = first; i < end; ++i) z[i - first] = args.scale * x[i];
    const Ref lse = AsLogarithm(LogSumExp(z));
    for (int64_t j = 0; j < width; ++j) {
      y[first + j] = args.log ? z[j] - lse : Ref(std::exp(z[j] - lse.value));
    }
  });
  test.ExpectClose(args.y, y);
}

void VerifyBackward(OpTester& test, const BackwardArgs& args) {
  const Values y = test.Before(args.y);
  const Values dy = test.Before(args.dy);
  Refs dx(y.size());
  ForEachVisibleRow(args.y, args.causal, [&](int64_t first, int64_t end) {
    Ref sum;
    for (int64_t i = first; i < end; ++i) sum += args.log ? dy[i] : dy[i] * y[i];
    for (int64_t i = first; i < end; ++i) {
      dx[i] = args.scale * (args.log ? dy[i] - std::exp(y[i]) * sum : y[i] * (dy[i] - sum));
    }
  });
  test.ExpectClose(args.dx, dx);
}

const auto kForward = OPERATOR(softmax_forward, VerifyForward, INPUT(x), OUTPUT(y),
                               OPTION(scale, 1), OPTION(log, 0), OPTION(causal, 0));

const auto kBackward = OPERATOR(softmax_backward, VerifyBackward, INPUT(dy), INPUT(y), OUTPUT(dx),
                                OPTION(scale, 1), OPTION(log, 0), OPTION(causal, 0));

ForwardArgs Forward(OpTester& test, const Tensor& x) {
  ForwardArgs args = kForward.Defaults();
  args.x = x;
  args.y = test.OutputOver({x});
  return args;
}

BackwardArgs Backward(OpTester& test, const ForwardArgs& forward) {
  BackwardArgs args = kBackward.From(kForward(forward));
  args.dy = test.Upstream(args.y);
  if (test.Gives(0.95)) args.dx = test.OutputOver({args.dy, args.y});
  return args;
}

void CheckBothDirections(OpTester& test, const ForwardArgs& forward) {
  test.Check(kForward(forward));
  test.Check(kBackward(Backward(test, forward)));
}

void ExerciseSoftmax(OpTester& test, Dtype dtype, const Shape& shape) {
  Random& random = test.random();
  ForwardArgs args = Forward(test, test.Normal(dtype, shape, 1, random.OneOf({0.1, 3.0})));
  args.scale = random.OneOf({1.0, 1.0, 0.088, 1.7, -0.6});
  args.log = random.Chance();
  args.causal = DrawCausal(random, shape);
  CheckBothDirections(test, args);
}

TEST_ROW_OPERATOR(Softmax, ExerciseSoftmax);

TEST_P(Softmax, SpreadsEvenlyOverAVocabulary) {
  OpTester test = MakeTester();
  const ForwardArgs args = Forward(test, test.Input(kF32, {2, 151936}, {0}));
  test.Check(kForward(args));
  test.ExpectValues(args.y, {6.5817e-6}, 1e-10);
}

TEST_P(Softmax, IsOneHotWhereALargeRowHasOneFiniteEntry) {
  constexpr int64_t kWidth = 151936;
  for (const int64_t hot : {int64_t{0}, kWidth / 2, kWidth - 1}) {
    Values x(kWidth, -kInfinity), y(kWidth, 0);
    x[hot] = 3;
    y[hot] = 1;
    OpTester test = MakeTester();
    ForwardArgs args = Forward(test, test.Input(kF32, {1, kWidth}, x));
    test.Check(kForward(args));
    test.ExpectValues(args.y, y);
    args.log = 1;
    CheckBothDirections(test, args);
  }
}

TEST_P(Softmax, GivesNanOnlyInRowsThatHaveNoDistribution) {
  for (const int64_t width : {5, 128, 4096, 70001}) {
    for (const bool log : {false, true}) {
      OpTester test = MakeTester();
      Values x = test.random().Normal(4 * width, 0, 1);
      std::fill_n(x.begin(), width, -kInfinity);
      x[2 * width - 1] = kInfinity;
      x[2 * width + width / 2] = kNan;
      ForwardArgs args = Forward(test, test.Input(kBF16, {4, width}, x));
      args.log = log;
      test.AllowNan();
      test.Check(kForward(args));
    }
  }
}

// A GPU moves short ones many at a time, and peels the ends off longer ones.
TEST_P(Softmax, TakesDenseRowsThatAreNoWholePackets) {
  uint64_t seed = 0;
  for (const int64_t width :
       {1, 3, 5, 9, 12, 31, 33, 49, 65, 66, 77, 127, 129, 197, 255, 257, 511, 513, 1023, 1370}) {
    for (const Dtype dtype : kFloatDtypes) {
      OpTester test = MakeTester({.seed = ++seed, .sharing = true});
      ExerciseSoftmax(test, dtype, {width < 100 ? 67 : 7, std::min<int64_t>(width, 5), width});
    }
  }
}

TEST_P(Softmax, IgnoresAShiftOfTheWholeRow) {
  for (const double shift : {-1e4, 1e4}) {
    OpTester test = MakeTester();
    CheckBothDirections(test, Forward(test, test.Normal(kF32, {3, 1000}, shift, 2)));
  }
}

TEST_P(Softmax, NeverReadsWhatTheCausalMaskHides) {
  uint64_t seed = 0;
  for (const Shape& shape : {Shape{2, 3, 64, 64}, {2, 5, 37}, {130, 1024}, {3, 40000}}) {
    for (const bool log : {false, true}) {
      OpTester test = MakeTester({.seed = ++seed});
      ForwardArgs forward = Forward(test, test.Normal(kFloatDtypes[seed % 3], shape));
      forward.log = log;
      forward.causal = 1;
      PutNanBehindMask(test, forward.x);
      test.Check(kForward(forward));
      const BackwardArgs backward = Backward(test, forward);
      PutNanBehindMask(test, backward.dy);
      test.Check(kBackward(backward));
    }
  }
}

TEST_P(Softmax, RefusesBadArguments) {
  OpTester test = MakeTester();
  const ForwardArgs args = Forward(test, test.Normal(kF32, {8, 4}));
  EXPECT_INVALID(test, kForward, args, causal, 1);
  EXPECT_INVALID(test, kForward, args, y, kAbsent);
  EXPECT_INVALID(test, kForward, args, y, WithDtype(args.y, kBF16));
  EXPECT_UNSUPPORTED(test, kForward, args, x, Transposed(test.Normal(kF32, {4, 8})));
}

TEST_P(Softmax, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  OpTester test = MakeTester({.batch_rows = 14136});
  CheckBothDirections(test, Forward(test, test.Normal(kBF16, {kTailRows, 151936})));
}

}  // namespace
}  // namespace stepfuse::test
