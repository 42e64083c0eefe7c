#include <numbers>

#include "ops/loss/divergence_suite.h"

namespace stepfuse::test {
namespace {

using Inputs = DivergenceInputs;

// Each side has probabilities of 0, but not alone where that would make the total infinite.
Inputs DrawInputs(OpTester& test, Dtype dtype, const Shape& shape) {
  Random& random = test.random();
  const double beta = random.OneOf({0.0, 1.0, 0.5, 0.5, 0.1, 0.999});
  Values x = random.Normal(Count(shape), -5, 1.4);
  Values target = random.Normal(Count(shape), -4, 1.1);
  for (int64_t i = 0; i < std::ssize(x); ++i) {
    const double draw = random.Uniform();
    if (draw < 0.03) x[i] = target[i] = -kInfinity;
    if (draw > 0.97 && beta > 0) x[i] = -kInfinity;
    if (draw > 0.95 && draw < 0.97 && beta < 1) target[i] = -kInfinity;
  }
  Inputs inputs = MaskedInputs(test, dtype, shape, x, target);
  inputs.beta = beta;
  return inputs;
}

const DivergenceSuite<stepfuse_jsd_forward_args, stepfuse_jsd_backward_args> kSuite{
    OPERATOR(jsd_forward, VerifyDivergenceForward, INPUT(x), INPUT(target), INPUT(row_mask),
             OUTPUT(loss), OPTION(beta, 0.5), OPTION(reduction, kBatchMean)),
    OPERATOR(jsd_backward, VerifyDivergenceBackward, INPUT(x), INPUT(target), INPUT(row_mask),
             OPTION(dloss, 1), INPUT(delement_loss), OUTPUT(dx), OUTPUT(dtarget), OPTION(beta, 0.5),
             OPTION(reduction, kBatchMean)),
    DrawInputs};

TEST_DIVERGENCE(Jsd, kSuite)

Inputs OneRow(OpTester& test, Dtype dtype, const Values& x, const Values& target, double beta) {
  const Shape shape = {1, std::ssize(x)};
  return {
      .x = test.Input(dtype, shape, x), .target = test.Input(dtype, shape, target), .beta = beta};
}

TEST_P(Jsd, MatchesAWorkedExample) {
  for (const auto& [beta, loss] :
       {std::pair{0.0, 0.1438410}, {0.25, 0.0260482}, {0.5, 0.0338221}, {1.0, 0.1308120}}) {
    OpTester test = MakeTester();
    const Inputs inputs =
        OneRow(test, kF32, {std::log(0.25), std::log(0.75)}, {std::log(0.5)}, beta);
    test.ExpectValues(kSuite.CheckForward(test, inputs, kBatchMean).loss, {loss}, 2e-6);
  }
}

TEST_P(Jsd, IsLog2BetweenDistributionsThatShareNothing) {
  for (const Dtype dtype : kFloatDtypes) {
    OpTester test = MakeTester();
    const Inputs inputs =
        OneRow(test, dtype, {0, -kInfinity, -kInfinity}, {-kInfinity, 0, -kInfinity}, 0.5);
    test.ExpectValues(kSuite.CheckForward(test, inputs, kSum).loss, {std::numbers::ln2}, 1e-6);
    const auto backward = kSuite.CheckBackward(test, inputs, kSum);
    test.ExpectValues(Slice(backward.dx, 1, 1, 2), {0});
    test.ExpectValues(Slice(backward.dtarget, 1, 0, 1), {0});
  }
}

TEST_P(Jsd, TakesZeroTimesLogZeroAsZeroAtTheEnds) {
  for (const double unused : {-kInfinity, kInfinity, kNan}) {
    OpTester test = MakeTester();
    const Values weights = {0, -kInfinity}, other = {0, unused};
    for (const Inputs& inputs :
         {OneRow(test, kBF16, other, weights, 0), OneRow(test, kBF16, weights, other, 1)}) {
      test.ExpectValues(kSuite.CheckForward(test, inputs, kSum).loss, {0});
      const auto backward = kSuite.CheckBackward(test, inputs, kSum);
      test.ExpectValues(backward.dx, {inputs.beta == 0 ? -1.0 : 1.0, 0});
    }
  }
}

TEST_P(Jsd, IsInfiniteAtTheEndsWhereOneSideRulesOutWhatTheOtherAllows) {
  for (const double beta : {0.0, 1.0}) {
    OpTester test = MakeTester();
    const Inputs inputs = OneRow(test, kBF16, {0, -kInfinity}, {-kInfinity, 0}, beta);
    EXPECT_EQ(test.After(kSuite.CheckForward(test, inputs, kSum).loss), Values{kInfinity});
    kSuite.CheckBothDirections(test, inputs, kNone);
  }
}

// In fp32 the mixture of these is normal, denormal and 0 in turn.
TEST_P(Jsd, SurvivesAMixtureThatUnderflows) {
  const Values logs = {-1, -60, -86, -87, -88, -95, -103, -110, -700, -60000};
  Values x, target;
  for (const double log : logs) {
    x.insert(x.end(), logs.size(), log);
    target.insert(target.end(), logs.begin(), logs.end());
  }
  for (const Dtype dtype : kFloatDtypes) {
    for (const double beta : {0.5, 1e-3, 1e-60, 1 - 1e-12}) {
      OpTester test = MakeTester();
      kSuite.CheckBothDirections(test, OneRow(test, dtype, x, target, beta), kNone);
    }
  }
}

// The accuracy bar is in proportion to the logarithms, which are far larger than this loss.
TEST_P(Jsd, HasNoBiasInFp32) {
  for (const double beta : {0.1, 0.5, 0.9}) {
    OpTester test = MakeTester();
    const auto draw = [&] { return test.random().Normal(100000, -12, 1); };
    const Inputs inputs = OneRow(test, kF32, draw(), draw(), beta);
    const Tensor loss = kSuite.CheckForward(test, inputs, kSum).loss;
    const Values x = test.Before(inputs.x), target = test.Before(inputs.target);
    double want = 0;
    for (size_t i = 0; i < x.size(); ++i) {
      const double p = beta * std::exp(target[i]), q = (1 - beta) * std::exp(x[i]);
      want += p * target[i] + q * x[i] - (p + q) * std::log(p + q);
    }
    test.ExpectValues(loss, {want}, 4e-7 * want);
  }
}

TEST_P(Jsd, PassesOnNan) {
  OpTester test = MakeTester();
  test.AllowNan();
  const Inputs inputs = OneRow(test, kBF16, {kNan, -1, -kInfinity, -2}, {-1, kNan, kNan, -3}, 0.5);
  kSuite.CheckBothDirections(test, inputs, kNone);
}

TEST_P(Jsd, RefusesABetaOutsideZeroToOneAndAMissingInput) {
  OpTester test = MakeTester();
  const Inputs inputs = OneRow(test, kBF16, {-1, -2}, {-1}, 0);
  auto backward = kSuite.Backward(test, inputs, kSum);
  for (const double bad : {-0.1, 1.1, kNan}) {
    EXPECT_INVALID(test, kSuite.forward, kSuite.Forward(test, inputs, kSum), beta, bad);
    EXPECT_INVALID(test, kSuite.backward, backward, beta, bad);
  }
  backward.dtarget = kAbsent;
  EXPECT_INVALID(test, kSuite.backward, backward, x, kAbsent);
}

}  // namespace
}  // namespace stepfuse::test
