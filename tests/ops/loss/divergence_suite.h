// The verifiers, calls and tests that KL divergence, JSD and TVD have in common.
#pragma once

#include "ops/loss/divergence_reference.h"
#include "support/suite.h"

namespace stepfuse::test {

template <typename Args>
concept HasLogTarget = requires(Args args) {
  args.log_target;
};
template <typename Args>
concept HasBeta = requires(Args args) {
  args.beta;
};

// Calls visit(index, its DivergenceRefs, 1 over the divisor) for each element of the kept rows.
template <typename Args, typename Visit>
void ForEachElement(const OpTester& test, const Args& args, Visit visit) {
  const Values target = test.Before(args.target);
  const Values x = test.BeforeOr(args.x, std::ssize(target), 0);
  const Values mask = test.BeforeOr(args.row_mask, Count(Leading(ShapeOf(args.target))), 1);
  const int64_t batch = HasLogTarget<Args> ? args.target.shape[0] : std::ssize(mask);
  const double divisor = args.reduction == kMean ? Count(args.target) : batch;
  const bool divides = args.reduction == kMean || args.reduction == kBatchMean;
  const double scale = divides ? InverseDivisor(test, args.row_mask, divisor) : 1;
  for (int64_t i = 0; i < std::ssize(target); ++i) {
    if (mask[i / Width(args.target)] == 0) continue;
    if constexpr (HasLogTarget<Args>) {
      visit(i, KlDivReference(x[i], target[i], args.log_target), scale);
    } else if constexpr (HasBeta<Args>) {
      visit(i, JsdReference(AsLogarithm(x[i]), AsLogarithm(target[i]), args.beta), scale);
    } else {
      visit(i, TvdReference(x[i], target[i]), scale);
    }
  }
}

template <typename Args>
void VerifyDivergenceForward(OpTester& test, const Args& args) {
  Refs loss(Count(args.loss));
  ForEachElement(test, args, [&](int64_t i, const DivergenceRefs& element, double scale) {
    loss[args.reduction == kNone ? i : 0] += scale * element.loss;
  });
  test.ExpectClose(args.loss, loss);
}

template <typename Args>
void VerifyDivergenceBackward(OpTester& test, const Args& args) {
  const double dloss = test.Before(args.dloss);
  const Values upstream = test.BeforeOr(args.delement_loss, Count(args.target), 1);
  Refs dx(upstream.size()), dtarget(upstream.size());
  ForEachElement(test, args, [&](int64_t i, const DivergenceRefs& element, double scale) {
    dx[i] = dloss * scale * upstream[i] * element.dx;
    dtarget[i] = dloss * scale * upstream[i] * element.dtarget;
  });
  test.ExpectClose(args.dx, dx);
  test.ExpectClose(args.dtarget, dtarget);
}

struct DivergenceInputs {
  Tensor x = kAbsent;
  Tensor target = kAbsent;
  Tensor row_mask = kAbsent;
  bool log_target = false;  // KL divergence's
  double beta = 0.5;        // JSD's
};

// With a mask at times, whose dropped rows hold NaN.
inline DivergenceInputs MaskedInputs(OpTester& test, Dtype dtype, const Shape& shape, Values x,
                                     Values target) {
  const Tensor row_mask = DrawRowMask(test, Leading(shape));
  if (IsGiven(row_mask)) {
    const Values mask = test.After(row_mask);
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      if (mask[i / shape.back()] == 0) x[i] = target[i] = kNan;
    }
  }
  return {test.Input(dtype, shape, x), test.Input(dtype, shape, target), row_mask};
}

template <typename ForwardArgs, typename BackwardArgs>
struct DivergenceSuite {
  using Inputs = DivergenceInputs;

  OperatorOf<ForwardArgs> forward;
  OperatorOf<BackwardArgs> backward;
  Inputs (*draw_inputs)(OpTester& test, Dtype dtype, const Shape& shape);

  template <typename Args>
  static Args WithInputs(Args args, const Inputs& inputs, stepfuse_reduction reduction) {
    args.x = inputs.x;
    args.target = inputs.target;
    args.row_mask = inputs.row_mask;
    if constexpr (HasLogTarget<Args>) args.log_target = inputs.log_target;
    if constexpr (HasBeta<Args>) args.beta = inputs.beta;
    args.reduction = reduction;
    return args;
  }

  ForwardArgs Forward(OpTester& test, const Inputs& inputs, stepfuse_reduction reduction) const {
    ForwardArgs args = WithInputs(forward.Defaults(), inputs, reduction);
    args.loss = reduction == kNone ? test.OutputOver({args.x, args.target}) : test.Output(kF32, {});
    return args;
  }

  BackwardArgs Backward(OpTester& test, const Inputs& inputs, stepfuse_reduction reduction) const {
    BackwardArgs args = WithInputs(backward.Defaults(), inputs, reduction);
    if (reduction == kNone && test.Gives()) args.delement_loss = test.Upstream(args.target);
    if (test.Gives(0.8)) args.dx = test.OutputOver({args.x, args.delement_loss});
    if (test.Gives(0.6)) {
      const bool upstream_is_taken = args.dx.data == args.delement_loss.data;
      args.dtarget =
          test.OutputOver({args.target, upstream_is_taken ? kAbsent : args.delement_loss});
    } else if (HasLogTarget<BackwardArgs> && !test.Gives(0.5)) {
      args.x = kAbsent;
    }
    return args;
  }

  // These check a call, and return it for a look at its outputs.

  ForwardArgs CheckForward(OpTester& test, const Inputs& inputs,
                           stepfuse_reduction reduction) const {
    const ForwardArgs args = Forward(test, inputs, reduction);
    test.Check(forward(args));
    return args;
  }

  BackwardArgs CheckBackward(OpTester& test, const Inputs& inputs,
                             stepfuse_reduction reduction) const {
    const BackwardArgs args = Backward(test, inputs, reduction);
    test.Check(backward(args));
    return args;
  }

  void CheckBothDirections(OpTester& test, const Inputs& inputs,
                           stepfuse_reduction reduction) const {
    CheckForward(test, inputs, reduction);
    CheckBackward(test, inputs, reduction);
  }

  // The forward pass runs twice because a total and the elements come from different kernels.
  void Exercise(OpTester& test, Dtype dtype, const Shape& shape) const {
    Random& random = test.random();
    const Inputs inputs = draw_inputs(test, dtype, shape);
    CheckForward(test, inputs, random.OneOf({kMean, kSum, kBatchMean}));
    CheckForward(test, inputs, kNone);
    test.Rewind();
    BackwardArgs args =
        Backward(test, inputs, random.OneOf({kMean, kSum, kBatchMean, kNone, kNone}));
    args.dloss = test.Scalar(random.OneOf({1.0, -0.75, 512.0}), random.FloatDtype());
    test.Check(backward(args));
  }

  void GivesZerosWhenEveryRowIsDropped(Device& device) const {
    for (const stepfuse_reduction reduction : {kMean, kSum, kBatchMean, kNone}) {
      OpTester test(device, {});
      const Inputs inputs{test.Input(kBF16, {3, 40}, {kNan}), test.Input(kBF16, {3, 40}, {kNan}),
                          test.Input(kU8, {3}, {0})};
      CheckBothDirections(test, inputs, reduction);
    }
  }

  void TakesRowsOfNoElements(Device& device) const {
    for (const stepfuse_reduction reduction : {kMean, kSum, kBatchMean, kNone}) {
      OpTester test(device, {});
      CheckBothDirections(test, draw_inputs(test, kBF16, {3, 0}), reduction);
    }
  }

  void KeepsARowForAnyBitOfItsMask(Device& device) const {
    OpTester test(device, {});
    const Inputs inputs{test.Normal(kF32, {4, 8}, -5), test.Input(kF32, {4, 8}, {0.125}),
                        test.Input(kI64, {4}, {0x1p32, 0, -100, 256})};
    CheckBothDirections(test, inputs, kBatchMean);
  }

  void CountsTheKeptRowsAgainInEachReplay(Device& device) const {
    OpTester test(device, {.execution = Execution::kGraph});
    const Inputs inputs{test.Normal(kF32, {4, 8}, -5), test.Input(kF32, {4, 8}, {0.125}),
                        test.Input(kU8, {4}, {1})};
    for (const Call& call : {forward(Forward(test, inputs, kBatchMean)),
                             backward(Backward(test, inputs, kBatchMean))}) {
      test.Check(call);
      for (const Values& mask : {Values{0, 1, 0, 0}, {0}, {1}}) {
        test.Write(inputs.row_mask, mask);
        test.CheckReplay();
      }
    }
  }

  // Each gradient needs an input that the other overwrites.
  void WritesBothGradientsInPlace(Device& device) const {
    uint64_t seed = 0;
    for (const int64_t width : {24, 1023, 20000}) {
      OpTester test(device, {.seed = ++seed});
      const BackwardArgs apart = Backward(test, draw_inputs(test, kBF16, {3, width}), kNone);
      for (const Tensor& dx : {apart.x, apart.delement_loss}) {
        for (const Tensor& dtarget : {apart.target, apart.delement_loss}) {
          if (dx.data == dtarget.data) continue;
          BackwardArgs args = apart;
          args.dx = dx;
          args.dtarget = dtarget;
          test.Check(backward(args));
          test.Rewind();
        }
      }
    }
  }

  void RefusesBadArguments(Device& device) const {
    OpTester test(device, {});
    const Inputs inputs = draw_inputs(test, kBF16, {16, 16});
    const ForwardArgs total = Forward(test, inputs, kMean);
    EXPECT_INVALID(test, forward, total, x, kAbsent);
    EXPECT_INVALID(test, forward, total, target, kAbsent);
    EXPECT_INVALID(test, forward, total, target, WithDtype(inputs.target, kF16));
    EXPECT_INVALID(test, forward, total, row_mask, test.Normal(kF32, {16}));
    EXPECT_INVALID(test, forward, total, loss, kAbsent);
    EXPECT_INVALID(test, forward, total, loss, WithDtype(total.loss, kBF16));
    EXPECT_INVALID(test, forward, total, loss, test.OutputLike(inputs.x));
    EXPECT_INVALID(test, forward, Forward(test, inputs, kNone), loss, total.loss);
    EXPECT_INVALID(test, forward, total, reduction, -1);
    EXPECT_INVALID(test, forward, total, reduction, 4);
    EXPECT_UNSUPPORTED(test, forward, total, target, Transposed(inputs.target));

    const BackwardArgs gradients = Backward(test, inputs, kMean);
    EXPECT_INVALID(test, backward, gradients, x, kAbsent);
    EXPECT_INVALID(test, backward, gradients, target, kAbsent);
    EXPECT_INVALID(test, backward, gradients, delement_loss, test.Upstream(inputs.x));
    EXPECT_INVALID(test, backward, gradients, dx, inputs.target);
    EXPECT_INVALID(test, backward, gradients, dtarget, inputs.x);
    EXPECT_INVALID(test, backward, gradients, dtarget, gradients.dx);
  }

  void ReachesTheLastRowsOfALargeTensor(Device& device) const {
    OpTester test(device, {.batch_rows = 14136});
    const Shape shape = {kTailRows, 151936};
    const Inputs inputs{test.Normal(kBF16, shape, -5), test.Normal(kBF16, shape, -4), kAbsent,
                        true};
    CheckForward(test, inputs, kNone);
    CheckBothDirections(test, inputs, kSum);
  }
};

}  // namespace stepfuse::test

#define TEST_FROM_SUITE(name, suite, test) \
  TEST_P(name, test) { (suite).test(device()); }

// Declares the fixture `name`, and runs the shared tests of a DivergenceSuite.
#define TEST_DIVERGENCE(name, suite)                                     \
  void Exercise##name(OpTester& test, Dtype dtype, const Shape& shape) { \
    (suite).Exercise(test, dtype, shape);                                \
  }                                                                      \
  TEST_ROW_OPERATOR(name, Exercise##name);                               \
  TEST_FROM_SUITE(name, suite, GivesZerosWhenEveryRowIsDropped)          \
  TEST_FROM_SUITE(name, suite, TakesRowsOfNoElements)                    \
  TEST_FROM_SUITE(name, suite, KeepsARowForAnyBitOfItsMask)              \
  TEST_FROM_SUITE(name, suite, CountsTheKeptRowsAgainInEachReplay)       \
  TEST_FROM_SUITE(name, suite, WritesBothGradientsInPlace)               \
  TEST_FROM_SUITE(name, suite, RefusesBadArguments)                      \
  TEST_P(name, ReachesTheLastRowsOfALargeTensor) {                       \
    SKIP_WITHOUT_HUGE_TENSORS();                                         \
    (suite).ReachesTheLastRowsOfALargeTensor(device());                  \
  }
