#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_kl_div_forward_args;
using BackwardArgs = stepfuse_kl_div_backward_args;

constexpr stepfuse_reduction kMean = STEPFUSE_REDUCTION_MEAN;
constexpr stepfuse_reduction kSum = STEPFUSE_REDUCTION_SUM;
constexpr stepfuse_reduction kNone = STEPFUSE_REDUCTION_NONE;
constexpr stepfuse_reduction kBatchMean = STEPFUSE_REDUCTION_BATCHMEAN;

// 1 over the reduction's divisor, or 0 for a mean over nothing.
template <typename Args>
double Normalizer(const Rig& rig, const Args& args) {
  if (args.reduction == kSum || args.reduction == kNone) return 1;
  double divisor = args.reduction == kMean ? Count(args.target) : args.target.shape[0];
  if (IsGiven(args.row_mask)) {
    const Values mask = rig.Before(args.row_mask);
    const int64_t kept = std::ssize(mask) - std::count(mask.begin(), mask.end(), 0);
    divisor = kept == 0 ? 0 : divisor * kept / std::ssize(mask);
  }
  return divisor == 0 ? 0 : 1.0 / divisor;
}

// Calls visit(index, p, log(p) - x) for each element whose row is kept and whose p is not 0.
template <typename Args, typename Visit>
void ForEachTerm(const Rig& rig, const Args& args, Visit visit) {
  const Values target = rig.Before(args.target);
  const Values x = rig.BeforeOr(args.x, std::ssize(target), 0);
  const Values mask = rig.BeforeOr(args.row_mask, Count(Leading(ShapeOf(args.target))), 1);
  for (int64_t i = 0; i < std::ssize(target); ++i) {
    const double p = args.log_target ? std::exp(target[i]) : target[i];
    if (mask[i / Width(args.target)] == 0 || p == 0) continue;
    visit(i, p, AsLogarithm(args.log_target ? target[i] : std::log(p)) - x[i]);
  }
}

void VerifyForward(Rig& rig, const ForwardArgs& args) {
  const double normalizer = Normalizer(rig, args);
  Refs loss(Count(args.loss));
  ForEachTerm(rig, args, [&](int64_t i, double p, Ref log_ratio) {
    loss[args.reduction == kNone ? i : 0] += normalizer * p * log_ratio;
  });
  rig.ExpectClose(args.loss, loss);
}

void VerifyBackward(Rig& rig, const BackwardArgs& args) {
  const double scale = rig.Before(args.dloss) * Normalizer(rig, args);
  const Values upstream = rig.BeforeOr(args.delement_loss, Count(args.target), 1);
  Refs dx(upstream.size()), dtarget(upstream.size());
  ForEachTerm(rig, args, [&](int64_t i, double p, Ref log_ratio) {
    const double g = scale * upstream[i];
    dx[i] = -g * p;
    dtarget[i] = g * (args.log_target ? p : 1) * (log_ratio + 1);
  });
  rig.ExpectClose(args.dx, dx);
  rig.ExpectClose(args.dtarget, dtarget);
}

const auto kForward =
    OPERATOR(kl_div_forward, VerifyForward, INPUT(x), INPUT(target), INPUT(row_mask), OUTPUT(loss),
             OPTION(log_target, 0), OPTION(reduction, kMean));

const auto kBackward = OPERATOR(kl_div_backward, VerifyBackward, INPUT(x), INPUT(target),
                                INPUT(row_mask), OPTION(dloss, 1), INPUT(delement_loss), OUTPUT(dx),
                                OUTPUT(dtarget), OPTION(log_target, 0), OPTION(reduction, kMean));

struct Inputs {
  Tensor x = kAbsent;
  Tensor target = kAbsent;
  Tensor row_mask = kAbsent;
  bool log_target = false;
};

// Some probabilities are 0, beside an x of -inf, and dropped rows hold NaN.
Inputs DrawInputs(Rig& rig, Dtype dtype, const Shape& shape) {
  Random& random = rig.random();
  Inputs inputs{.log_target = random.Chance()};
  Values mask(Count(Leading(shape)), 1);
  if (rig.Gives(0.5)) {
    // The last row stays, or a case of one wide row might compute nothing.
    for (size_t row = 0; row + 1 < mask.size(); ++row) mask[row] = random.OneOf({0, 1, 1, 255});
    // The ABI's probes expect an index tensor to be refused as U8, which a mask is not.
    const Dtype mask_dtype = rig.conditions().all_tensors ? kU8 : random.OneOf({kU8, kI32, kI64});
    inputs.row_mask = rig.Input(mask_dtype, Leading(shape), mask, Layout::kSpaced);
  }
  Values x = random.Bell(Count(shape), -5, 1.4);
  Values target = random.Bell(Count(shape), -4, 1.1);
  for (int64_t i = 0; i < std::ssize(x); ++i) {
    if (random.Chance(0.05)) x[i] = target[i] = -kInfinity;
    if (mask[i / shape.back()] == 0) x[i] = target[i] = kNan;
    if (!inputs.log_target) target[i] = std::exp(target[i]);
  }
  inputs.x = rig.Input(dtype, shape, x);
  inputs.target = rig.Input(dtype, shape, target);
  return inputs;
}

template <typename Args>
Args WithInputs(Args args, const Inputs& inputs, stepfuse_reduction reduction) {
  args.x = inputs.x;
  args.target = inputs.target;
  args.row_mask = inputs.row_mask;
  args.log_target = inputs.log_target;
  args.reduction = reduction;
  return args;
}

ForwardArgs Forward(Rig& rig, const Inputs& inputs, stepfuse_reduction reduction) {
  ForwardArgs args = WithInputs(kForward.Defaults(), inputs, reduction);
  args.loss = reduction == kNone ? rig.OutputOver({args.x, args.target}) : rig.Output(kF32, {});
  return args;
}

BackwardArgs Backward(Rig& rig, const Inputs& inputs, stepfuse_reduction reduction) {
  BackwardArgs args = WithInputs(kBackward.Defaults(), inputs, reduction);
  if (reduction == kNone && rig.Gives()) args.delement_loss = rig.Upstream(args.target);
  if (rig.Gives(0.8)) args.dx = rig.OutputOver({args.x, args.delement_loss});
  if (rig.Gives(0.6)) {
    const bool upstream_is_taken = args.dx.data == args.delement_loss.data;
    args.dtarget = rig.OutputOver({args.target, upstream_is_taken ? kAbsent : args.delement_loss});
  } else if (!rig.Gives(0.5)) {
    args.x = kAbsent;
  }
  return args;
}

void CheckBothDirections(Rig& rig, const Inputs& inputs, stepfuse_reduction reduction) {
  rig.Check(kForward(Forward(rig, inputs, reduction)));
  rig.Check(kBackward(Backward(rig, inputs, reduction)));
}

// The forward pass runs twice because a total and the elements come from different kernels.
void ExerciseKlDiv(Rig& rig, Dtype dtype, const Shape& shape) {
  Random& random = rig.random();
  const Inputs inputs = DrawInputs(rig, dtype, shape);
  rig.Check(kForward(Forward(rig, inputs, random.OneOf({kMean, kSum, kBatchMean}))));
  rig.Check(kForward(Forward(rig, inputs, kNone)));
  rig.Rewind();
  BackwardArgs args = Backward(rig, inputs, random.OneOf({kMean, kSum, kBatchMean, kNone, kNone}));
  args.dloss = rig.Scalar(random.OneOf({1.0, -0.75, 512.0}), random.FloatDtype());
  rig.Check(kBackward(args));
}

TEST_ROW_OPERATOR(KlDiv, ExerciseKlDiv);

TEST_P(KlDiv, MatchesAWorkedExample) {
  Rig rig = MakeRig();
  const Inputs inputs{rig.Input(kF32, {3, 2, 2}, {std::log(0.25), std::log(0.75)}),
                      rig.Input(kF32, {3, 2, 2}, {0.5})};
  for (const auto& [reduction, rows_worth] :
       {std::pair{kSum, 6.0}, {kBatchMean, 2}, {kMean, 0.5}}) {
    const ForwardArgs args = Forward(rig, inputs, reduction);
    rig.Check(kForward(args));
    rig.ExpectValues(args.loss, {0.143841 * rows_worth}, 2e-6 * rows_worth);
  }
}

TEST_P(KlDiv, TakesZeroTimesLogZeroAsZero) {
  for (const Dtype dtype : kFloatDtypes) {
    for (const bool log_target : {false, true}) {
      for (const double unused_x : {-kInfinity, kInfinity, kNan}) {
        Rig rig = MakeRig();
        const Values target = log_target ? Values{0, -kInfinity} : Values{1, 0};
        const Inputs inputs{rig.Input(dtype, {1, 2}, {0, unused_x}),
                            rig.Input(dtype, {1, 2}, target), kAbsent, log_target};
        const ForwardArgs forward = Forward(rig, inputs, kSum);
        rig.Check(kForward(forward));
        rig.ExpectValues(forward.loss, {0});
        const BackwardArgs backward = Backward(rig, inputs, kSum);
        rig.Check(kBackward(backward));
        rig.ExpectValues(backward.dx, {-1, 0});
        rig.ExpectValues(backward.dtarget, {1, 0});
      }
    }
  }
}

TEST_P(KlDiv, IsInfiniteWhereTheInputRulesOutWhatTheTargetAllows) {
  Rig rig = MakeRig();
  const Inputs inputs{rig.Input(kBF16, {1, 2}, {0, -kInfinity}), rig.Input(kBF16, {1, 2}, {0.5})};
  const ForwardArgs args = Forward(rig, inputs, kSum);
  rig.Check(kForward(args));
  EXPECT_EQ(rig.After(args.loss), Values{kInfinity});
  CheckBothDirections(rig, inputs, kNone);
}

// Clamping the target to an epsilon, or flushing it to 0, shows in dtarget.
TEST_P(KlDiv, TakesTheLogarithmOfTinyProbabilities) {
  Rig rig = MakeRig();
  const Inputs inputs{rig.Bell(kF32, {1, 3}, -5), rig.Input(kF32, {1, 3}, {1e-12, 1e-25, 1e-40})};
  CheckBothDirections(rig, inputs, kNone);
}

TEST_P(KlDiv, GivesZerosWhenEveryRowIsDropped) {
  for (const stepfuse_reduction reduction : {kMean, kSum, kBatchMean, kNone}) {
    Rig rig = MakeRig();
    const Inputs inputs{rig.Input(kBF16, {3, 40}, {kNan}), rig.Input(kBF16, {3, 40}, {kNan}),
                        rig.Input(kU8, {3}, {0})};
    CheckBothDirections(rig, inputs, reduction);
  }
}

TEST_P(KlDiv, TakesRowsOfNoElements) {
  for (const stepfuse_reduction reduction : {kMean, kSum, kBatchMean, kNone}) {
    Rig rig = MakeRig();
    CheckBothDirections(rig, DrawInputs(rig, kBF16, {3, 0}), reduction);
  }
}

TEST_P(KlDiv, KeepsARowForAnyBitOfItsMask) {
  Rig rig = MakeRig();
  const Inputs inputs{rig.Bell(kF32, {4, 8}, -5), rig.Input(kF32, {4, 8}, {0.125}),
                      rig.Input(kI64, {4}, {0x1p32, 0, -100, 256})};
  CheckBothDirections(rig, inputs, kBatchMean);
}

TEST_P(KlDiv, CountsTheKeptRowsAgainInEachReplay) {
  Rig rig = MakeRig({.execution = Execution::kGraph});
  const Inputs inputs{rig.Bell(kF32, {4, 8}, -5), rig.Input(kF32, {4, 8}, {0.125}),
                      rig.Input(kU8, {4}, {1})};
  for (const Call& call :
       {kForward(Forward(rig, inputs, kBatchMean)), kBackward(Backward(rig, inputs, kBatchMean))}) {
    rig.Check(call);
    for (const Values& mask : {Values{0, 1, 0, 0}, {0}, {1}}) {
      rig.Write(inputs.row_mask, mask);
      rig.CheckReplay();
    }
  }
}

// Each gradient needs an input that the other overwrites.
TEST_P(KlDiv, WritesBothGradientsInPlace) {
  uint64_t seed = 0;
  for (const int64_t width : {24, 1023, 20000}) {
    Rig rig = MakeRig({.seed = ++seed});
    const BackwardArgs apart = Backward(rig, DrawInputs(rig, kBF16, {3, width}), kNone);
    for (const Tensor& dx : {apart.x, apart.delement_loss}) {
      for (const Tensor& dtarget : {apart.target, apart.delement_loss}) {
        if (dx.data == dtarget.data) continue;
        BackwardArgs args = apart;
        args.dx = dx;
        args.dtarget = dtarget;
        rig.Check(kBackward(args));
        rig.Rewind();
      }
    }
  }
}

TEST_P(KlDiv, RefusesBadArguments) {
  Rig rig = MakeRig();
  const Inputs inputs = DrawInputs(rig, kBF16, {16, 16});
  const ForwardArgs forward = Forward(rig, inputs, kMean);
  EXPECT_INVALID(rig, kForward, forward, x, kAbsent);
  EXPECT_INVALID(rig, kForward, forward, target, kAbsent);
  EXPECT_INVALID(rig, kForward, forward, target, WithDtype(inputs.target, kF16));
  EXPECT_INVALID(rig, kForward, forward, row_mask, rig.Bell(kF32, {16}));
  EXPECT_INVALID(rig, kForward, forward, loss, kAbsent);
  EXPECT_INVALID(rig, kForward, forward, loss, WithDtype(forward.loss, kBF16));
  EXPECT_INVALID(rig, kForward, forward, loss, rig.OutputLike(inputs.x));
  EXPECT_INVALID(rig, kForward, Forward(rig, inputs, kNone), loss, forward.loss);
  EXPECT_INVALID(rig, kForward, forward, log_target, 2);
  EXPECT_INVALID(rig, kForward, forward, reduction, -1);
  EXPECT_INVALID(rig, kForward, forward, reduction, 4);
  EXPECT_UNSUPPORTED(rig, kForward, forward, target, Transposed(inputs.target));

  const BackwardArgs backward = Backward(rig, inputs, kMean);
  EXPECT_INVALID(rig, kBackward, backward, x, kAbsent);
  EXPECT_INVALID(rig, kBackward, backward, target, kAbsent);
  EXPECT_INVALID(rig, kBackward, backward, delement_loss, rig.Upstream(inputs.x));
  EXPECT_INVALID(rig, kBackward, backward, dx, inputs.target);
  EXPECT_INVALID(rig, kBackward, backward, dtarget, inputs.x);
  EXPECT_INVALID(rig, kBackward, backward, dtarget, backward.dx);
}

TEST_P(KlDiv, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  Rig rig = MakeRig({.batch_rows = 14136});
  const Shape shape = {kTailRows, 151936};
  const Inputs inputs{rig.Bell(kBF16, shape, -5), rig.Bell(kBF16, shape, -4), kAbsent, true};
  rig.Check(kForward(Forward(rig, inputs, kNone)));
  CheckBothDirections(rig, inputs, kSum);
}

}  // namespace
}  // namespace stepfuse::test
