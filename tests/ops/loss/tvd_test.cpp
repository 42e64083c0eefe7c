#include "ops/loss/divergence_suite.h"

namespace stepfuse::test {
namespace {

using Inputs = DivergenceInputs;

// Some elements tie.
Inputs DrawInputs(OpTester& test, Dtype dtype, const Shape& shape) {
  Random& random = test.random();
  Values x = random.Normal(Count(shape), 0.1, 0.025);
  const Values target = random.Normal(Count(shape), 0.1, 0.02);
  for (int64_t i = 0; i < std::ssize(x); ++i) {
    if (random.Chance(0.05)) x[i] = target[i];
  }
  return MaskedInputs(test, dtype, shape, x, target);
}

const DivergenceSuite<stepfuse_tvd_forward_args, stepfuse_tvd_backward_args> kSuite{
    OPERATOR(tvd_forward, VerifyDivergenceForward, INPUT(x), INPUT(target), INPUT(row_mask),
             OUTPUT(loss), OPTION(reduction, kBatchMean)),
    OPERATOR(tvd_backward, VerifyDivergenceBackward, INPUT(x), INPUT(target), INPUT(row_mask),
             OPTION(dloss, 1), INPUT(delement_loss), OUTPUT(dx), OUTPUT(dtarget),
             OPTION(reduction, kBatchMean)),
    DrawInputs};

TEST_DIVERGENCE(Tvd, kSuite)

TEST_P(Tvd, MatchesAWorkedExampleWithATie) {
  for (const Dtype dtype : kFloatDtypes) {
    OpTester test = MakeTester();
    const Inputs inputs{test.Input(dtype, {2, 3}, {0.25, 0.25, 0.5}),
                        test.Input(dtype, {2, 3}, {0.75, 0.25, 0})};
    test.ExpectValues(kSuite.CheckForward(test, inputs, kBatchMean).loss, {0.5});
    const auto backward = kSuite.CheckBackward(test, inputs, kBatchMean);
    test.ExpectValues(backward.dx, {-0.25, 0, 0.25});
    test.ExpectValues(backward.dtarget, {0.25, 0, -0.25});
  }
}

TEST_P(Tvd, DoesNotTakeADenormalDifferenceForATie) {
  OpTester test = MakeTester();
  const Inputs inputs{test.Input(kF32, {1, 2}, {1e-44, 0}), test.Input(kF32, {1, 2}, {0, 1e-44})};
  test.ExpectValues(kSuite.CheckBackward(test, inputs, kSum).dx, {0.5, -0.5});
}

}  // namespace
}  // namespace stepfuse::test
