#include "ops/norm_reference.h"
#include "ops/rope_reference.h"
#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_qk_norm_rope_forward_args;
using BackwardArgs = stepfuse_qk_norm_rope_backward_args;

void VerifyForward(Rig& rig, const ForwardArgs& args) {
  const Rotation rotation = WithRotation(args, Rotation{});
  const auto verify = [&](const Tensor& x, const Tensor& weight, const Tensor& out) {
    const NormReference norm(rig, x, weight, args.weight_offset, args.rounding);
    const Values rstd = norm.Rstd(args.eps);
    Refs rounded;
    if (norm.RoundsMidway()) {
      rounded = norm.Y(rstd, true);
      for (Ref& y : rounded) y = Round(x.dtype, y);
    }
    rig.ExpectClose(out, Rotate(rig, rotation, x, norm.Y(rstd, false), Direction::kForward),
                    Rotate(rig, rotation, x, rounded, Direction::kForward));
  };
  verify(args.q, args.q_weight, args.q_out);
  if (IsGiven(args.k)) verify(args.k, args.k_weight, args.k_out);
}

void VerifyBackward(Rig& rig, const BackwardArgs& args) {
  const auto verify = [&](const Tensor& dout, const Tensor& x, const Tensor& weight,
                          const Tensor& dx, const Tensor& dweight) {
    const NormReference norm(rig, x, weight, args.weight_offset, args.rounding);
    const Values rstd = norm.Rstd(args.eps);
    const Refs dy = Rotate(rig, WithRotation(args, Rotation{}), x, AsRefs(rig.Before(dout)),
                           Direction::kBackward);
    rig.ExpectClose(dx, norm.Dx(rstd, dy));
    norm.ExpectDweight(rig, dweight, args.accumulate, rstd, dy);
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

ForwardArgs DrawForward(Rig& rig, const Tensor& q, const Tensor& k) {
  Random& random = rig.random();
  const Rotation rotation = DrawRotation(rig, q, {.full_width = random.Chance()});
  ForwardArgs args = WithRotation(rotation, kForward.Defaults());
  const auto draw = [&](const Tensor& x, Tensor& weight, Tensor& out) {
    if (rig.Gives(0.8)) weight = rig.Bell(random.ParameterDtype(x.dtype), {Width(x)}, 1, 0.5);
    out = rig.OutputOver({x}, Layout::kHeads);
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

BackwardArgs DrawBackward(Rig& rig, const ForwardArgs& forward) {
  BackwardArgs args = WithRotation(forward, kBackward.Defaults());
  args.q = forward.q;
  args.k = forward.k;
  args.q_weight = forward.q_weight;
  args.k_weight = forward.k_weight;
  args.eps = forward.eps;
  args.weight_offset = forward.weight_offset;
  args.rounding = forward.rounding;
  args.accumulate = rig.random().Chance();
  const auto draw = [&](const Tensor& x, const Tensor& weight, Tensor& dout, Tensor& dx,
                        Tensor& dweight) {
    dout = rig.Bell(x.dtype, ShapeOf(x), 0.25, 1, Layout::kHeads);
    if (rig.Gives(0.8)) dx = rig.OutputOver({dout}, Layout::kHeads);
    if (IsGiven(weight) && rig.Gives(0.8)) {
      dweight = rig.ParameterGradient(x.dtype, {Width(x)}, args.accumulate);
    }
  };
  draw(args.q, args.q_weight, args.dq_out, args.dq, args.dq_weight);
  if (IsGiven(args.k)) draw(args.k, args.k_weight, args.dk_out, args.dk, args.dk_weight);
  return args;
}

void CheckBothDirections(Rig& rig, const ForwardArgs& forward) {
  rig.Check(kForward(forward));
  rig.Rewind();
  rig.Check(kBackward(DrawBackward(rig, forward)));
}

void ExerciseQkNormRope(Rig& rig, Dtype dtype, const Shape& shape) {
  const Tensor q = DrawHeads(rig, dtype, shape);
  const Tensor k = rig.Gives() ? DrawHeads(rig, dtype, shape) : kAbsent;
  CheckBothDirections(rig, DrawForward(rig, q, k));
}

TEST_OPERATOR(QkNormRope, ExerciseQkNormRope, 512);

TEST_P(QkNormRope, TakesQwen3HeadsInPackedQkv) {
  for (uint64_t seed = 0; seed < 4; ++seed) {
    Rig rig = MakeRig({.seed = seed, .workspace_share = seed % 2 * 1.0});
    const Tensor qkv = rig.Bell(kBF16, {2, 9, 32 + 8 + 8, 128});
    const ForwardArgs forward = DrawForward(rig, Slice(qkv, 2, 0, 32), Slice(qkv, 2, 32, 8));
    rig.Check(kForward(forward));

    BackwardArgs backward = DrawBackward(rig, forward);
    const Tensor dqkv = rig.Bell(kBF16, ShapeOf(qkv));
    backward.dq = backward.dq_out = Slice(dqkv, 2, 0, 32);
    backward.dk = backward.dk_out = Slice(dqkv, 2, 32, 8);
    rig.Check(kBackward(backward));
  }
}

TEST_P(QkNormRope, GivesNanForPositionsOutsideTheTable) {
  Rig rig = MakeRig();
  ForwardArgs args = DrawForward(rig, rig.Bell(kBF16, {4, 3, 64}), kAbsent);
  args.positions = rig.Input(kI64, {4}, {0, 100, -1, 0x1p32 + 1});
  rig.AllowNan();
  rig.Check(kForward(args));
}

TEST_P(QkNormRope, RefusesBadArguments) {
  Rig rig = MakeRig();
  const ForwardArgs too_wide = DrawForward(rig, rig.Bell(kBF16, {2, 1, 514}), kAbsent);
  rig.ExpectRefused(kForward(too_wide), STEPFUSE_UNSUPPORTED, "512");

  const Tensor q = rig.Bell(kBF16, {5, 4, 16});
  const ForwardArgs forward = DrawForward(rig, q, rig.Bell(kBF16, {5, 2, 16}));
  EXPECT_INVALID(rig, kForward, forward, eps, -1);
  EXPECT_INVALID(rig, kForward, forward, rounding, 2);

  const BackwardArgs backward = DrawBackward(rig, forward);
  EXPECT_INVALID(rig, kBackward, backward, q_weight, kAbsent);
  EXPECT_INVALID(rig, kBackward, backward, dk_out, kAbsent);
  EXPECT_INVALID(rig, kBackward, backward, dq, backward.q);
}

TEST_P(QkNormRope, RefusesPlanesAndFullWidthTablesWithoutTheFlag) {
  for (const TableForm form : {TableForm{.full_width = true}, {.sections = true}}) {
    Rig rig = MakeRig();
    const Tensor q = rig.Bell(kBF16, {3, 5, 4, 16});
    ForwardArgs forward = WithRotation(DrawRotation(rig, q, form), DrawForward(rig, q, kAbsent));
    forward.full_width = 0;
    rig.ExpectRefused(kForward(forward), STEPFUSE_INVALID_ARGUMENT, "cos");
    rig.ExpectRefused(kBackward(DrawBackward(rig, forward)), STEPFUSE_INVALID_ARGUMENT, "cos");
  }
}

TEST_P(QkNormRope, TakesAComplexTable) {
  for (uint64_t seed = 0; seed < 6; ++seed) {
    Rig rig = MakeRig({.seed = seed});
    const Tensor q = rig.Bell(kFloatDtypes[seed % 3], {2, 5, 4, 128});
    const Rotation rotation = DrawRotation(rig, q, {.complex = true});
    CheckBothDirections(rig, WithRotation(rotation, DrawForward(rig, q, kAbsent)));
  }
}

TEST_P(QkNormRope, SumsALargeWeightGradientWithTheLeastWorkspace) {
  Rig rig = MakeRig({.workspace_share = 0, .execution = Execution::kRepeated});
  ExerciseQkNormRope(rig, kBF16, {2, 500, 128});
}

TEST_P(QkNormRope, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  Rig rig = MakeRig({.batch_rows = 524296});
  CheckBothDirections(rig, DrawForward(rig, rig.Bell(kBF16, {kTailRows, 32, 128}), kAbsent));
}

}  // namespace
}  // namespace stepfuse::test
