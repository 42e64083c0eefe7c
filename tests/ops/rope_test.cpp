#include "ops/rope_reference.h"
#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_rope_forward_args;
using BackwardArgs = stepfuse_rope_backward_args;

void ExpectRotated(Rig& rig, const Rotation& rotation, const Tensor& in, const Tensor& out,
                   Direction direction) {
  if (!IsGiven(out)) return;
  rig.ExpectClose(out, Rotate(rig, rotation, in, AsRefs(rig.Before(in)), direction));
}

void VerifyForward(Rig& rig, const ForwardArgs& args) {
  const Rotation rotation = WithRotation(args, Rotation{});
  ExpectRotated(rig, rotation, args.q, args.q_out, Direction::kForward);
  ExpectRotated(rig, rotation, args.k, args.k_out, Direction::kForward);
}

void VerifyBackward(Rig& rig, const BackwardArgs& args) {
  const Rotation rotation = WithRotation(args, Rotation{});
  ExpectRotated(rig, rotation, args.dq_out, args.dq, Direction::kBackward);
  ExpectRotated(rig, rotation, args.dk_out, args.dk, Direction::kBackward);
}

const auto kForward = OPERATOR(rope_forward, VerifyForward, INPUT(q), INPUT(k), INPUT(cos),
                               INPUT(sin), INPUT(positions), OUTPUT(q_out), OUTPUT(k_out),
                               OPTION(style, STEPFUSE_ROPE_HALF), OPTION(rotary_dim, 0));

const auto kBackward = OPERATOR(rope_backward, VerifyBackward, INPUT(dq_out), INPUT(dk_out),
                                INPUT(cos), INPUT(sin), INPUT(positions), OUTPUT(dq), OUTPUT(dk),
                                OPTION(style, STEPFUSE_ROPE_HALF), OPTION(rotary_dim, 0));

ForwardArgs DrawForward(Rig& rig, const Tensor& q, const Tensor& k) {
  ForwardArgs args = WithRotation(DrawRotation(rig, q), kForward.Defaults());
  args.q = q;
  args.k = k;
  args.q_out = rig.OutputOver({q}, Layout::kHeads);
  if (IsGiven(k)) args.k_out = rig.OutputOver({k}, Layout::kHeads);
  return args;
}

// The forward pass's inputs serve as the upstream gradients.
void CheckBothDirections(Rig& rig, const ForwardArgs& forward) {
  rig.Check(kForward(forward));
  rig.Rewind();

  BackwardArgs args = WithRotation(forward, kBackward.Defaults());
  if (rig.Gives(0.8)) {
    args.dq_out = forward.q;
    args.dq = forward.q_out;
  }
  args.dk_out = forward.k;
  if (rig.Gives(0.8)) args.dk = forward.k_out;
  rig.Check(kBackward(args));
}

void ExerciseRope(Rig& rig, Dtype dtype, const Shape& shape) {
  const Tensor q = DrawHeads(rig, dtype, shape);
  const Tensor k = rig.Gives() ? DrawHeads(rig, dtype, shape) : kAbsent;
  CheckBothDirections(rig, DrawForward(rig, q, k));
}

TEST_OPERATOR(Rope, ExerciseRope, 2560);

TEST_P(Rope, RotatesSlicesOfPackedQkvInPlace) {
  for (const int64_t head_dim : {6, 128}) {
    Rig rig = MakeRig();
    const Tensor qkv = rig.Bell(kBF16, {2, 5, 9 + 3 + 3, head_dim});
    ForwardArgs args = DrawForward(rig, Slice(qkv, 2, 0, 9), Slice(qkv, 2, 9, 3));
    args.q_out = args.q;
    args.k_out = args.k;
    CheckBothDirections(rig, args);
  }
}

TEST_P(Rope, GivesNanForPositionsOutsideTheTable) {
  for (const int64_t head_dim : {10, 64}) {
    Rig rig = MakeRig();
    ForwardArgs args = kForward.Defaults();
    args.q = rig.Bell(kBF16, {5, 3, head_dim});
    args.q_out = rig.OutputLike(args.q);
    args.rotary_dim = head_dim == 10 ? 6 : 32;
    args.cos = rig.Bell(kF32, {4, args.rotary_dim / 2});
    args.sin = rig.Bell(kF32, {4, args.rotary_dim / 2});
    args.positions = rig.Input(kI64, {5}, {3, 4, -1, 0x1p32 + 1, 0});
    rig.AllowNan();
    CheckBothDirections(rig, args);
  }
}

TEST_P(Rope, RefusesBadArguments) {
  Rig rig = MakeRig();
  const Tensor q = rig.Bell(kBF16, {2, 5, 16, 16});
  const ForwardArgs args = DrawForward(rig, q, rig.Bell(kBF16, {2, 5, 3, 16}));
  EXPECT_INVALID(rig, kForward, args, rotary_dim, 7);
  EXPECT_INVALID(rig, kForward, args, rotary_dim, 18);
  EXPECT_INVALID(rig, kForward, args, rotary_dim, -2);
  EXPECT_INVALID(rig, kForward, args, style, 2);
  EXPECT_INVALID(rig, kForward, args, k, Slice(args.k, 1, 0, 4));
  EXPECT_INVALID(rig, kForward, args, k, WithDtype(args.k, kF16));
  EXPECT_INVALID(rig, kForward, args, k_out, kAbsent);
  EXPECT_INVALID(rig, kForward, args, sin, kAbsent);
  EXPECT_INVALID(rig, kForward, args, positions, rig.Input(kI32, {3, 5}, {0}));
  EXPECT_UNSUPPORTED(rig, kForward, args, q, Transposed(q));
}

TEST_P(Rope, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  Rig rig = MakeRig({.batch_rows = 524296});
  CheckBothDirections(rig, DrawForward(rig, rig.Bell(kBF16, {kTailRows, 32, 128}), kAbsent));
}

}  // namespace
}  // namespace stepfuse::test
