// Modulate and the gated residual.
#include "ops/norm/modulation_reference.h"
#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ModulateArgs = stepfuse_modulate_forward_args;
using ModulateBackwardArgs = stepfuse_modulate_backward_args;
using GateArgs = stepfuse_gated_residual_forward_args;
using GateBackwardArgs = stepfuse_gated_residual_backward_args;

void VerifyModulate(OpTester& test, const ModulateArgs& args) {
  test.ExpectClose(args.y, Modulated(test, AsRefs(test.Before(args.x)), args.scale, args.shift));
}

void VerifyModulateBackward(OpTester& test, const ModulateBackwardArgs& args) {
  const Refs dy = AsRefs(test.Before(args.dy));
  test.ExpectClose(args.dx, Scaled(test, dy, args.scale, 1));
  ExpectSum(test, args.dscale, Product(AsRefs(test.Before(args.x)), dy));
  ExpectSum(test, args.dshift, dy);
}

void VerifyGate(OpTester& test, const GateArgs& args) {
  Refs gated = Scaled(test, AsRefs(test.Before(args.value)), args.gate);
  test.ExpectClose(args.y, Shifted(test, std::move(gated), args.residual));
}

void VerifyGateBackward(OpTester& test, const GateBackwardArgs& args) {
  const Refs dy = AsRefs(test.Before(args.dy));
  test.ExpectClose(args.dvalue, Scaled(test, dy, args.gate));
  ExpectSum(test, args.dgate, Product(AsRefs(test.Before(args.value)), dy));
}

const auto kModulate =
    OPERATOR(modulate_forward, VerifyModulate, INPUT(x), INPUT(scale), INPUT(shift), OUTPUT(y));

const auto kModulateBackward =
    OPERATOR(modulate_backward, VerifyModulateBackward, INPUT(dy), INPUT(x), INPUT(scale),
             OUTPUT(dx), OUTPUT(dscale), OUTPUT(dshift));

const auto kGate = OPERATOR(gated_residual_forward, VerifyGate, INPUT(residual), INPUT(gate),
                            INPUT(value), OUTPUT(y));

const auto kGateBackward = OPERATOR(gated_residual_backward, VerifyGateBackward, INPUT(dy),
                                    INPUT(gate), INPUT(value), OUTPUT(dgate), OUTPUT(dvalue));

ModulateArgs DrawModulate(OpTester& test, const Tensor& x) {
  ModulateArgs args = kModulate.Defaults();
  args.x = x;
  args.y = test.OutputOver({x});
  return WithModulations(test, args);
}

ModulateBackwardArgs DrawModulateBackward(OpTester& test, const Tensor& x) {
  ModulateBackwardArgs args = kModulateBackward.Defaults();
  args.dy = test.Upstream(x);
  if (test.Gives(0.8)) args.dx = test.OutputOver({args.dy});
  args = WithModulationGradients(test, args);
  if (IsGiven(args.dscale) || test.Gives(0.5)) args.x = x;
  return args;
}

GateArgs DrawGate(OpTester& test, const Tensor& value) {
  GateArgs args = kGate.Defaults();
  args.residual = test.Normal(value.dtype, ShapeOf(value));
  args.gate = DrawModulations(test, value.dtype, DrawModulationShape(test, value))[0];
  args.value = value;
  args.y = test.OutputOver({args.residual, value});
  return args;
}

GateBackwardArgs DrawGateBackward(OpTester& test, const GateArgs& forward) {
  GateBackwardArgs args = kGateBackward.Defaults();
  args.dy = test.Upstream(forward.value);
  args.gate = forward.gate;
  if (test.Gives(0.8))
    args.dgate = DrawModulationGradients(test, args.dy.dtype, ShapeOf(args.gate))[0];
  if (IsGiven(args.dgate) || test.Gives(0.5)) args.value = forward.value;
  if (test.Gives(0.8)) args.dvalue = test.OutputOver({args.dy});
  return args;
}

void ExerciseModulate(OpTester& test, Dtype dtype, const Shape& shape) {
  test.Check(kModulate(DrawModulate(test, test.Normal(dtype, shape, 0.3, 2))));
  test.Release();
  test.Check(kModulateBackward(DrawModulateBackward(test, test.Normal(dtype, shape, 0.3, 2))));
}

void ExerciseGatedResidual(OpTester& test, Dtype dtype, const Shape& shape) {
  const GateArgs forward = DrawGate(test, test.Normal(dtype, shape, 0.3, 2));
  test.Check(kGate(forward));
  test.Check(kGateBackward(DrawGateBackward(test, forward)));
}

TEST_ROW_OPERATOR(Modulate, ExerciseModulate);
TEST_MODULATIONS(Modulate, ExerciseModulate);
TEST_OPERATOR(GatedResidual, ExerciseGatedResidual, 65536);
TEST_MODULATIONS(GatedResidual, ExerciseGatedResidual);

TEST_P(Modulate, TakesEachSubsetOfTensors) {
  for (const Shape& shape : {Shape{2, 5, 64}, {3, 2, 1283}}) {
    OpTester test = MakeTester({.sample_rank = 1});
    const Tensor x = test.Normal(kBF16, shape);
    CheckEachSubset(test, kModulate(DrawModulate(test, x)), {"scale", "shift"});
    ModulateBackwardArgs backward = DrawModulateBackward(test, x);
    CheckEachSubset(test, kModulateBackward(backward), {"dx", "dscale", "dshift"});
    backward.dscale = kAbsent;
    CheckEachSubset(test, kModulateBackward(backward), {"x", "scale", "dx"});
  }
}

// In bf16, 1 + scale would be 1 and the shift would leave nothing.
TEST_P(Modulate, RoundsOnlyItsResult) {
  OpTester test = MakeTester();
  ModulateArgs args = kModulate.Defaults();
  args.x = test.Input(kBF16, {2, 3, 64}, {3});
  args.scale = test.Input(kBF16, {2, 64}, {0x1p-10});
  args.shift = test.Input(kBF16, {2, 64}, {-3});
  args.y = test.OutputLike(args.x);
  test.Check(kModulate(args));
  test.ExpectValues(args.y, {0x3p-10});
}

TEST_P(Modulate, KeepsANanWithinItsSampleAndColumn) {
  OpTester test = MakeTester({.sample_rank = 1});
  const ModulateBackwardArgs args = DrawModulateBackward(test, test.Normal(kBF16, {3, 5, 40}));
  Values dy = test.After(args.dy);
  dy[5 * 40] = dy[10 * 40 - 1] = kNan;
  test.Write(args.dy, dy);
  test.AllowNan();
  test.Check(kModulateBackward(args));
}

TEST_P(Modulate, RefusesBadArguments) {
  OpTester test = MakeTester();
  const Tensor x = test.Normal(kBF16, {2, 3, 16});
  const ModulateArgs forward = DrawModulate(test, x);
  EXPECT_INVALID(test, kModulate, forward, x, kAbsent);
  EXPECT_INVALID(test, kModulate, forward, y, kAbsent);
  EXPECT_INVALID(test, kModulate, forward, y, WithDtype(forward.y, kF16));

  const ModulateBackwardArgs backward = DrawModulateBackward(test, x);
  EXPECT_INVALID(test, kModulateBackward, backward, dy, kAbsent);
  EXPECT_INVALID(test, kModulateBackward, backward, x, kAbsent);
  EXPECT_INVALID(test, kModulateBackward, backward, dx, x);
  EXPECT_INVALID(test, kModulateBackward, backward, dshift, backward.dscale);
}

TEST_P(GatedResidual, WritesOverEitherInput) {
  for (const int64_t width : {37, 1024}) {
    OpTester test = MakeTester({.sample_rank = 1});
    GateArgs args = DrawGate(test, test.Normal(kBF16, {2, 5, width}));
    for (const Tensor& input : {args.residual, args.value}) {
      args.y = input;
      test.Check(kGate(args));
    }
  }
}

TEST_P(GatedResidual, TakesEachSubsetOfGradients) {
  for (const Shape& shape : {Shape{2, 5, 64}, {3, 2, 1283}}) {
    OpTester test = MakeTester({.sample_rank = 1});
    const GateArgs forward = DrawGate(test, test.Normal(kBF16, shape));
    CheckEachSubset(test, kGateBackward(DrawGateBackward(test, forward)), {"dgate", "dvalue"});
  }
}

TEST_P(GatedResidual, RefusesBadArguments) {
  OpTester test = MakeTester();
  const GateArgs forward = DrawGate(test, test.Normal(kBF16, {2, 3, 16}));
  EXPECT_INVALID(test, kGate, forward, residual, kAbsent);
  EXPECT_INVALID(test, kGate, forward, residual, WithDtype(forward.residual, kF16));
  EXPECT_INVALID(test, kGate, forward, gate, kAbsent);
  EXPECT_INVALID(test, kGate, forward, value, kAbsent);
  EXPECT_INVALID(test, kGate, forward, y, kAbsent);

  const GateBackwardArgs backward = DrawGateBackward(test, forward);
  EXPECT_INVALID(test, kGateBackward, backward, gate, kAbsent);
  EXPECT_INVALID(test, kGateBackward, backward, value, kAbsent);
  EXPECT_INVALID(test, kGateBackward, backward, dvalue, backward.value);
}

}  // namespace
}  // namespace stepfuse::test
