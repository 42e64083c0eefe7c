#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_swiglu_forward_args;
using BackwardArgs = stepfuse_swiglu_backward_args;

// Half 0 of `packed` is the gate and half 1 is up. Without `packed`, it is `separate`.
Tensor Half(const Tensor& packed, int half, const Tensor& separate) {
  if (!IsGiven(packed)) return separate;
  return Slice(packed, -1, half * Width(packed) / 2, Width(packed) / 2);
}

void VerifyBackward(Rig& rig, const BackwardArgs& args) {
  const Values gate = rig.Before(Half(args.gate_up, 0, args.gate));
  const Values up = rig.Before(Half(args.gate_up, 1, args.up));
  const Values dy = rig.BeforeOr(args.dy, gate.size(), 0);
  Refs y(gate.size()), dgate(gate.size()), dup(gate.size());
  for (size_t i = 0; i < gate.size(); ++i) {
    const double u = args.gate_multiplier * gate[i];
    const double s = 1 / (1 + std::exp(-u));
    const double e = dy[i] * args.down_multiplier;
    y[i] = u * s * up[i] * args.down_multiplier;
    dup[i] = e * u * s;
    dgate[i] = e * up[i] * args.gate_multiplier * (s + u * s * (Ref(1) - s));
  }
  rig.ExpectClose(args.y, y);
  rig.ExpectClose(Half(args.dgate_up, 0, args.dgate), dgate);
  rig.ExpectClose(Half(args.dgate_up, 1, args.dup), dup);
}

// The forward pass is the backward one asked for y alone.
BackwardArgs AsBackward(const ForwardArgs& forward) {
  BackwardArgs args{};
  args.struct_size = sizeof args;
  args.gate = forward.gate;
  args.up = forward.up;
  args.gate_up = forward.gate_up;
  args.y = forward.y;
  args.gate_multiplier = forward.gate_multiplier;
  args.down_multiplier = forward.down_multiplier;
  return args;
}

void VerifyForward(Rig& rig, const ForwardArgs& args) { VerifyBackward(rig, AsBackward(args)); }

const auto kForward =
    OPERATOR(swiglu_forward, VerifyForward, INPUT(gate), INPUT(up), INPUT(gate_up), OUTPUT(y),
             OPTION(gate_multiplier, 1), OPTION(down_multiplier, 1));

const auto kBackward = OPERATOR(swiglu_backward, VerifyBackward, INPUT(dy), INPUT(gate), INPUT(up),
                                INPUT(gate_up), OUTPUT(dgate), OUTPUT(dup), OUTPUT(dgate_up),
                                OUTPUT(y), OPTION(gate_multiplier, 1), OPTION(down_multiplier, 1));

ForwardArgs DrawForward(Rig& rig, Dtype dtype, const Shape& shape, bool packed) {
  ForwardArgs args = kForward.Defaults();
  if (packed) {
    args.gate_up = rig.Bell(dtype, WithWidth(shape, 2 * shape.back()), 0, 3);
    args.y = rig.Output(dtype, shape);
  } else {
    args.gate = rig.Bell(dtype, shape, 0, 3);
    args.up = rig.Bell(dtype, shape);
    args.y = rig.OutputOver({args.gate, args.up});
  }
  args.gate_multiplier = rig.random().OneOf({1.0, 0.7, -1.3});
  args.down_multiplier = rig.random().OneOf({1.0, 0.35});
  return args;
}

BackwardArgs DrawBackward(Rig& rig, const ForwardArgs& forward) {
  BackwardArgs args = AsBackward(forward);
  args.dy = rig.Upstream(forward.y);
  // Only one output can take dy's place.
  const int heir = rig.random().Between(0, 2);
  const auto dy_for = [&](int output) { return output == heir ? args.dy : kAbsent; };
  if (IsGiven(args.gate_up)) {
    if (rig.Gives(0.9)) args.dgate_up = rig.OutputOver({args.gate_up});
  } else {
    if (rig.Gives()) args.dgate = rig.OutputOver({args.gate, dy_for(0)});
    if (rig.Gives()) args.dup = rig.OutputOver({args.up, dy_for(1)});
  }
  args.y = kAbsent;
  if (rig.Gives(0.5)) args.y = heir == 2 ? rig.OutputOver({args.dy}) : rig.OutputLike(args.dy);
  return args;
}

void CheckBothDirections(Rig& rig, const ForwardArgs& forward) {
  rig.Check(kForward(forward));
  rig.Rewind();
  rig.Check(kBackward(DrawBackward(rig, forward)));
}

void ExerciseSeparate(Rig& rig, Dtype dtype, const Shape& shape) {
  CheckBothDirections(rig, DrawForward(rig, dtype, shape, false));
}

void ExercisePacked(Rig& rig, Dtype dtype, const Shape& shape) {
  CheckBothDirections(rig, DrawForward(rig, dtype, shape, true));
}

TEST_OPERATOR(Swiglu, ExerciseSeparate, 16384);
TEST_OPERATOR(PackedSwiglu, ExercisePacked, 16384);

TEST_P(Swiglu, TakesSlicesOfOneTensor) {
  Rig rig = MakeRig();
  const Tensor up_then_gate = rig.Bell(kBF16, {5, 96});
  ForwardArgs args = kForward.Defaults();
  args.up = Slice(up_then_gate, 1, 0, 48);
  args.gate = Slice(up_then_gate, 1, 48, 48);
  args.y = args.gate;
  CheckBothDirections(rig, args);
}

TEST_P(Swiglu, StaysFiniteAtExtremeGates) {
  for (const Dtype dtype : kFloatDtypes) {
    Rig rig = MakeRig();
    ForwardArgs args = kForward.Defaults();
    args.gate = rig.Input(dtype, {3, 8}, {-1e4, -200, -30, -1e-4, 0, 30, 200, 1e4});
    args.up = rig.Bell(dtype, {3, 8}, 0, 0.5);
    args.y = rig.OutputLike(args.up);
    CheckBothDirections(rig, args);
  }
}

TEST_P(Swiglu, RefusesBadArguments) {
  Rig rig = MakeRig();
  const ForwardArgs separate = DrawForward(rig, kBF16, {4, 16}, false);
  const ForwardArgs packed = DrawForward(rig, kBF16, {4, 16}, true);
  EXPECT_INVALID(rig, kForward, separate, up, kAbsent);
  EXPECT_INVALID(rig, kForward, separate, gate_up, packed.gate_up);
  EXPECT_INVALID(rig, kForward, separate, y, kAbsent);
  EXPECT_INVALID(rig, kForward, packed, gate_up, Slice(packed.gate_up, 1, 0, 31));

  const BackwardArgs backward = DrawBackward(rig, separate);
  EXPECT_INVALID(rig, kBackward, backward, dy, kAbsent);
  EXPECT_INVALID(rig, kBackward, backward, dup, backward.dgate);
  EXPECT_INVALID(rig, kBackward, backward, dgate_up, rig.OutputLike(packed.gate_up));
}

TEST_P(PackedSwiglu, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  Rig rig = MakeRig({.batch_rows = 87384});
  ExercisePacked(rig, kBF16, {kTailRows, 12288});
}

}  // namespace
}  // namespace stepfuse::test
