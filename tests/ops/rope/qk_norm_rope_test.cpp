#include "ops/norm/norm_reference.h"
#include "ops/rope/rope_reference.h"
#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_qk_norm_rope_forward_args;
using BackwardArgs = stepfuse_qk_norm_rope_backward_args;

void VerifyForward(OpTester& test, const ForwardArgs& args) {
  const Rotation rotation = WithRotation(args, Rotation{});
  const auto verify = [&](const Tensor& x, const Tensor& weight, const Tensor& out) {
    const NormReference norm(test, x, weight, args.weight_offset, args.rounding);
    const Values rstd = norm.Rstd(args.eps);
    Refs rounded;
    if (norm.RoundsIntermediate()) {
      rounded = norm.Y(rstd, true);
      for (Ref& y : rounded) y = Round(x.dtype, y);
    }
    test.ExpectClose(out, Rotate(test, rotation, x, norm.Y(rstd, false), Direction::kForward),
                     Rotate(test, rotation, x, rounded, Direction::kForward));
  };
  verify(args.q, args.q_weight, args.q_out);
  if (IsGiven(args.k)) verify(args.k, args.k_weight, args.k_out);
}

void VerifyBackward(OpTester& test, const BackwardArgs& args) {
  const auto verify = [&](const Tensor& dout, const Tensor& x, const Tensor& weight,
                          const Tensor& dx, const Tensor& dweight) {
    const NormReference norm(test, x, weight, args.weight_offset, args.rounding);
    const Values rstd = norm.Rstd(args.eps);
    const Refs dy = Rotate(test, WithRotation(args, Rotation{}), x, AsRefs(test.Before(dout)),
                           Direction::kBackward);
    test.ExpectClose(dx, norm.Dx(rstd, dy));
    norm.ExpectDweight(test, dweight, args.accumulate, rstd, dy);
  };
  verify(args.dq_out, args.q, args.q_weight, args.dq, args.dq_weight);
  if (IsGiven(args.k)) verify(args.dk_out, args.k, args.k_weight, args.dk, args.dk_weight);
}

const auto kForward = OPERATOR(
    qk_norm_rope_forward, VerifyForward, INPUT(q), INPUT(k), INPUT(q_weight), INPUT(k_weight),
    INPUT(cos), INPUT(sin), INPUT(positions), OUTPUT(q_out), OUTPUT(k_out),
    OPTION(style, STEPFUSE_ROPE_HALF), OPTION(rotary_dim, 0), OPTION(eps, 0x1p-23),
    OPTION(weight_offset, 0), OPTION(rounding, STEPFUSE_NORM_ROUND_ONCE), OPTION(full_width, 0));

const auto kBackward = OPERATOR(
    qk_norm_rope_backward, VerifyBackward, INPUT(dq_out), INPUT(dk_out), INPUT(q), INPUT(k),
    INPUT(q_weight), INPUT(k_weight), INPUT(cos), INPUT(sin), INPUT(positions), OUTPUT(dq),
    OUTPUT(dk), OUTPUT(dq_weight), OUTPUT(dk_weight), OPTION(style, STEPFUSE_ROPE_HALF),
    OPTION(rotary_dim, 0), OPTION(eps, 0x1p-23), OPTION(weight_offset, 0),
    OPTION(rounding, STEPFUSE_NORM_ROUND_ONCE), OPTION(accumulate, 0), OPTION(full_width, 0));

ForwardArgs DrawForward(OpTester& test, const Tensor& q, const Tensor& k) {
  Random& random = test.random();
  const Rotation rotation = DrawRotation(test, q, {.full_width = random.Chance()});
  ForwardArgs args = WithRotation(rotation, kForward.Defaults());
  const auto draw = [&](const Tensor& x, Tensor& weight, Tensor& out) {
    if (test.Gives(0.8)) weight = test.Normal(random.ParameterDtype(x.dtype), {Width(x)}, 1, 0.5);
    out = test.OutputOver({x}, Layout::kHeads);
  };
  args.q = q;
  args.k = k;
  draw(q, args.q_weight, args.q_out);
  if (IsGiven(k)) draw(k, args.k_weight, args.k_out);
  args.eps = random.OneOf({args.eps, 1e-6, 0.1});
  args.weight_offset = random.OneOf({0, 0, 1});
  args.rounding = random.OneOf({STEPFUSE_NORM_ROUND_ONCE, STEPFUSE_NORM_ROUND_LLAMA});
  return args;
}

BackwardArgs DrawBackward(OpTester& test, const ForwardArgs& forward) {
  BackwardArgs args = kBackward.From(kForward(forward));
  args.accumulate = test.random().Chance();
  const auto draw = [&](const Tensor& x, const Tensor& weight, Tensor& dout, Tensor& dx,
                        Tensor& dweight) {
    dout = test.Normal(x.dtype, ShapeOf(x), 0.25, 1, Layout::kHeads);
    if (test.Gives(0.8)) dx = test.OutputOver({dout}, Layout::kHeads);
    if (IsGiven(weight) && test.Gives(0.8)) {
      dweight = test.ParameterGradient(x.dtype, {Width(x)}, args.accumulate);
    }
  };
  draw(args.q, args.q_weight, args.dq_out, args.dq, args.dq_weight);
  if (IsGiven(args.k)) draw(args.k, args.k_weight, args.dk_out, args.dk, args.dk_weight);
  return args;
}

void CheckBothDirections(OpTester& test, const ForwardArgs& forward) {
  test.Check(kForward(forward));
  test.Rewind();
  test.Check(kBackward(DrawBackward(test, forward)));
}

void ExerciseQkNormRope(OpTester& test, Dtype dtype, const Shape& shape) {
  const Tensor q = DrawHeads(test, dtype, shape);
  const Tensor k = test.Gives() ? DrawHeads(test, dtype, shape) : kAbsent;
  CheckBothDirections(test, DrawForward(test, q, k));
}

TEST_OPERATOR(QkNormRope, ExerciseQkNormRope, 512);

TEST_P(QkNormRope, TakesQwen3HeadsInPackedQkv) {
  for (uint64_t seed = 0; seed < 4; ++seed) {
    OpTester test = MakeTester({.seed = seed, .workspace_share = seed % 2 * 1.0});
    const Tensor qkv = test.Normal(kBF16, {2, 9, 32 + 8 + 8, 128});
    const ForwardArgs forward = DrawForward(test, Slice(qkv, 2, 0, 32), Slice(qkv, 2, 32, 8));
    test.Check(kForward(forward));

    BackwardArgs backward = DrawBackward(test, forward);
    const Tensor dqkv = test.Normal(kBF16, ShapeOf(qkv));
    backward.dq = backward.dq_out = Slice(dqkv, 2, 0, 32);
    backward.dk = backward.dk_out = Slice(dqkv, 2, 32, 8);
    test.Check(kBackward(backward));
  }
}

TEST_P(QkNormRope, GivesNanForPositionsOutsideTheTable) {
  OpTester test = MakeTester();
  ForwardArgs args = DrawForward(test, test.Normal(kBF16, {4, 3, 64}), kAbsent);
  args.positions = test.Input(kI64, {4}, {0, 100, -1, 0x1p32 + 1});
  test.AllowNan();
  test.Check(kForward(args));
}

TEST_P(QkNormRope, RefusesBadArguments) {
  OpTester test = MakeTester();
  const ForwardArgs too_wide = DrawForward(test, test.Normal(kBF16, {2, 1, 514}), kAbsent);
  test.ExpectRefused(kForward(too_wide), STEPFUSE_UNSUPPORTED, "512");

  const Tensor q = test.Normal(kBF16, {5, 4, 16});
  const ForwardArgs forward = DrawForward(test, q, test.Normal(kBF16, {5, 2, 16}));
  EXPECT_INVALID(test, kForward, forward, eps, -1);
  EXPECT_INVALID(test, kForward, forward, rounding, 2);

  const BackwardArgs backward = DrawBackward(test, forward);
  EXPECT_INVALID(test, kBackward, backward, q_weight, kAbsent);
  EXPECT_INVALID(test, kBackward, backward, dk_out, kAbsent);
  EXPECT_INVALID(test, kBackward, backward, dq, backward.q);
}

TEST_P(QkNormRope, RefusesPlanesAndFullWidthTablesWithoutTheFlag) {
  for (const TableForm form : {TableForm{.full_width = true}, {.sections = true}}) {
    OpTester test = MakeTester();
    const Tensor q = test.Normal(kBF16, {3, 5, 4, 16});
    ForwardArgs forward = WithRotation(DrawRotation(test, q, form), DrawForward(test, q, kAbsent));
    forward.full_width = 0;
    test.ExpectRefused(kForward(forward), STEPFUSE_INVALID_ARGUMENT, "cos");
    test.ExpectRefused(kBackward(DrawBackward(test, forward)), STEPFUSE_INVALID_ARGUMENT, "cos");
  }
}

TEST_P(QkNormRope, TakesAComplexTable) {
  for (uint64_t seed = 0; seed < 6; ++seed) {
    OpTester test = MakeTester({.seed = seed});
    const Tensor q = test.Normal(kFloatDtypes[seed % 3], {2, 5, 4, 128});
    const Rotation rotation = DrawRotation(test, q, {.complex = true});
    CheckBothDirections(test, WithRotation(rotation, DrawForward(test, q, kAbsent)));
  }
}

TEST_P(QkNormRope, SumsALargeWeightGradientWithTheLeastWorkspace) {
  OpTester test = MakeTester({.workspace_share = 0, .execution = Execution::kRepeated});
  ExerciseQkNormRope(test, kBF16, {2, 500, 128});
}

TEST_P(QkNormRope, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  OpTester test = MakeTester({.batch_rows = 524296});
  CheckBothDirections(test, DrawForward(test, test.Normal(kBF16, {kTailRows, 32, 128}), kAbsent));
}

}  // namespace
}  // namespace stepfuse::test
