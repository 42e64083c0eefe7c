#include "ops/loss/divergence_suite.h"

namespace stepfuse::test {
namespace {

using Inputs = DivergenceInputs;

// Some probabilities are 0, beside an x of -inf.
Inputs DrawInputs(OpTester& test, Dtype dtype, const Shape& shape) {
  Random& random = test.random();
  const bool log_target = random.Chance();
  Values x = random.Normal(Count(shape), -5, 1.4);
  Values target = random.Normal(Count(shape), -4, 1.1);
  for (int64_t i = 0; i < std::ssize(x); ++i) {
    if (random.Chance(0.05)) x[i] = target[i] = -kInfinity;
    if (!log_target) target[i] = std::exp(target[i]);
  }
  Inputs inputs = MaskedInputs(test, dtype, shape, x, target);
  inputs.log_target = log_target;
  return inputs;
}

const DivergenceSuite<stepfuse_kl_div_forward_args, stepfuse_kl_div_backward_args> kSuite{
    OPERATOR(kl_div_forward, VerifyDivergenceForward, INPUT(x), INPUT(target), INPUT(row_mask),
             OUTPUT(loss), OPTION(log_target, 0), OPTION(reduction, kMean)),
    OPERATOR(kl_div_backward, VerifyDivergenceBackward, INPUT(x), INPUT(target), INPUT(row_mask),
             OPTION(dloss, 1), INPUT(delement_loss), OUTPUT(dx), OUTPUT(dtarget),
             OPTION(log_target, 0), OPTION(reduction, kMean)),
    DrawInputs};

TEST_DIVERGENCE(KlDiv, kSuite)

TEST_P(KlDiv, MatchesAWorkedExample) {
  OpTester test = MakeTester();
  const Inputs inputs{test.Input(kF32, {3, 2, 2}, {std::log(0.25), std::log(0.75)}),
                      test.Input(kF32, {3, 2, 2}, {0.5})};
  for (const auto& [reduction, rows_worth] :
       {std::pair{kSum, 6.0}, {kBatchMean, 2}, {kMean, 0.5}}) {
    const Tensor loss = kSuite.CheckForward(test, inputs, reduction).loss;
    test.ExpectValues(loss, {0.143841 * rows_worth}, 2e-6 * rows_worth);
  }
}

TEST_P(KlDiv, TakesZeroTimesLogZeroAsZero) {
  for (const Dtype dtype : kFloatDtypes) {
    for (const bool log_target : {false, true}) {
      for (const double unused_x : {-kInfinity, kInfinity, kNan}) {
        OpTester test = MakeTester();
        const Values target = log_target ? Values{0, -kInfinity} : Values{1, 0};
        const Inputs inputs{test.Input(dtype, {1, 2}, {0, unused_x}),
                            test.Input(dtype, {1, 2}, target), kAbsent, log_target};
        test.ExpectValues(kSuite.CheckForward(test, inputs, kSum).loss, {0});
        const auto backward = kSuite.CheckBackward(test, inputs, kSum);
        test.ExpectValues(backward.dx, {-1, 0});
        test.ExpectValues(backward.dtarget, {1, 0});
      }
    }
  }
}

TEST_P(KlDiv, IsInfiniteWhereTheInputRulesOutWhatTheTargetAllows) {
  OpTester test = MakeTester();
  const Inputs inputs{test.Input(kBF16, {1, 2}, {0, -kInfinity}), test.Input(kBF16, {1, 2}, {0.5})};
  EXPECT_EQ(test.After(kSuite.CheckForward(test, inputs, kSum).loss), Values{kInfinity});
  kSuite.CheckBothDirections(test, inputs, kNone);
}

// Clamping the target to an epsilon, or flushing it to 0, shows in dtarget.
TEST_P(KlDiv, TakesTheLogarithmOfTinyProbabilities) {
  OpTester test = MakeTester();
  const Inputs inputs{test.Normal(kF32, {1, 3}, -5),
                      test.Input(kF32, {1, 3}, {1e-12, 1e-25, 1e-40})};
  kSuite.CheckBothDirections(test, inputs, kNone);
}

TEST_P(KlDiv, RefusesABadFlag) {
  OpTester test = MakeTester();
  const auto args = kSuite.Forward(test, DrawInputs(test, kBF16, {2, 8}), kMean);
  EXPECT_INVALID(test, kSuite.forward, args, log_target, 2);
}

}  // namespace
}  // namespace stepfuse::test
