#include "ops/mlp/activation_reference.h"
#include "support/suite.h"

namespace stepfuse::test {
namespace {

// What sets the two operators apart: their structs, options and activation with its slope.
struct Silu {
  using Forward = stepfuse_swiglu_forward_args;
  using Backward = stepfuse_swiglu_backward_args;

  static void Draw(OpTester& test, Forward& args) {
    args.gate_multiplier = test.random().OneOf({1.0, 0.7, -1.3});
    args.down_multiplier = test.random().OneOf({1.0, 0.35});
  }
  static std::array<Ref, 2> Activate(const Backward& args, double gate) {
    const auto [value, slope] =
        ValueAndSlope(STEPFUSE_ACTIVATION_SILU, args.gate_multiplier * gate);
    return {args.down_multiplier * value, args.down_multiplier * args.gate_multiplier * slope};
  }
};

struct Gelu {
  using Forward = stepfuse_geglu_forward_args;
  using Backward = stepfuse_geglu_backward_args;

  static void Draw(OpTester& test, Forward& args) {
    args.approximate =
        test.random().Chance() ? STEPFUSE_APPROXIMATION_TANH : STEPFUSE_APPROXIMATION_NONE;
  }
  static std::array<Ref, 2> Activate(const Backward& args, double a) {
    const bool exact = args.approximate == STEPFUSE_APPROXIMATION_NONE;
    return ValueAndSlope(exact ? STEPFUSE_ACTIVATION_GELU : STEPFUSE_ACTIVATION_GELU_TANH, a);
  }
};

// Half 0 of `packed` is the gate and half 1 is up. Without `packed`, it is `separate`.
Tensor Half(const Tensor& packed, int half, const Tensor& separate) {
  if (!IsGiven(packed)) return separate;
  return Slice(packed, -1, half * Width(packed) / 2, Width(packed) / 2);
}

template <class Op>
void VerifyBackward(OpTester& test, const typename Op::Backward& args) {
  const Values gate = test.Before(Half(args.gate_up, 0, args.gate));
  const Values up = test.Before(Half(args.gate_up, 1, args.up));
  const Values dy = test.BeforeOr(args.dy, gate.size(), 0);
  Refs y(gate.size()), dgate(gate.size()), dup(gate.size());
  for (size_t i = 0; i < gate.size(); ++i) {
    const auto [value, slope] = Op::Activate(args, gate[i]);
    y[i] = value * up[i];
    dup[i] = dy[i] * value;
    dgate[i] = dy[i] * up[i] * slope;
  }
  test.ExpectClose(args.y, y);
  test.ExpectClose(Half(args.dgate_up, 0, args.dgate), dgate);
  test.ExpectClose(Half(args.dgate_up, 1, args.dup), dup);
}

template <class Op>
void VerifyForward(OpTester& test, const typename Op::Forward& args);

const auto kForward =
    OPERATOR(swiglu_forward, VerifyForward<Silu>, INPUT(gate), INPUT(up), INPUT(gate_up), OUTPUT(y),
             OPTION(gate_multiplier, 1), OPTION(down_multiplier, 1));

const auto kBackward =
    OPERATOR(swiglu_backward, VerifyBackward<Silu>, INPUT(dy), INPUT(gate), INPUT(up),
             INPUT(gate_up), OUTPUT(dgate), OUTPUT(dup), OUTPUT(dgate_up), OUTPUT(y),
             OPTION(gate_multiplier, 1), OPTION(down_multiplier, 1));

const auto kGegluForward =
    OPERATOR(geglu_forward, VerifyForward<Gelu>, INPUT(gate), INPUT(up), INPUT(gate_up), OUTPUT(y),
             OPTION(approximate, STEPFUSE_APPROXIMATION_NONE));

const auto kGegluBackward =
    OPERATOR(geglu_backward, VerifyBackward<Gelu>, INPUT(dy), INPUT(gate), INPUT(up),
             INPUT(gate_up), OUTPUT(dgate), OUTPUT(dup), OUTPUT(dgate_up), OUTPUT(y),
             OPTION(approximate, STEPFUSE_APPROXIMATION_NONE));

const auto& ForwardOf(Silu /*op*/) { return kForward; }
const auto& ForwardOf(Gelu /*op*/) { return kGegluForward; }
const auto& BackwardOf(Silu /*op*/) { return kBackward; }
const auto& BackwardOf(Gelu /*op*/) { return kGegluBackward; }

// The forward pass is the backward one asked for y alone.
template <class Op>
void VerifyForward(OpTester& test, const typename Op::Forward& args) {
  VerifyBackward<Op>(test, BackwardOf(Op{}).From(ForwardOf(Op{})(args)));
}

template <class Op>
typename Op::Forward DrawForward(OpTester& test, Dtype dtype, const Shape& shape, bool packed) {
  auto args = ForwardOf(Op{}).Defaults();
  if (packed) {
    args.gate_up = test.Normal(dtype, WithWidth(shape, 2 * shape.back()), 0, 3);
    args.y = test.Output(dtype, shape);
  } else {
    args.gate = test.Normal(dtype, shape, 0, 3);
    args.up = test.Normal(dtype, shape);
    args.y = test.OutputOver({args.gate, args.up});
  }
  Op::Draw(test, args);
  return args;
}

template <class Op>
typename Op::Backward DrawBackward(OpTester& test, const typename Op::Forward& forward) {
  auto args = BackwardOf(Op{}).From(ForwardOf(Op{})(forward));
  args.dy = test.Upstream(forward.y);
  // Only one output can take dy's place.
  const int heir = test.random().Between(0, 2);
  const auto dy_for = [&](int output) { return output == heir ? args.dy : kAbsent; };
  if (IsGiven(args.gate_up)) {
    if (test.Gives(0.9)) args.dgate_up = test.OutputOver({args.gate_up});
  } else {
    if (test.Gives()) args.dgate = test.OutputOver({args.gate, dy_for(0)});
    if (test.Gives()) args.dup = test.OutputOver({args.up, dy_for(1)});
  }
  args.y = kAbsent;
  if (test.Gives(0.5)) args.y = heir == 2 ? test.OutputOver({args.dy}) : test.OutputLike(args.dy);
  return args;
}

template <class Op>
void CheckBothDirections(OpTester& test, const typename Op::Forward& forward) {
  test.Check(ForwardOf(Op{})(forward));
  test.Rewind();
  test.Check(BackwardOf(Op{})(DrawBackward<Op>(test, forward)));
}

template <class Op>
void ExerciseSeparate(OpTester& test, Dtype dtype, const Shape& shape) {
  CheckBothDirections<Op>(test, DrawForward<Op>(test, dtype, shape, false));
}

template <class Op>
void ExercisePacked(OpTester& test, Dtype dtype, const Shape& shape) {
  CheckBothDirections<Op>(test, DrawForward<Op>(test, dtype, shape, true));
}

TEST_OPERATOR(Swiglu, ExerciseSeparate<Silu>, 16384);
TEST_OPERATOR(PackedSwiglu, ExercisePacked<Silu>, 16384);
TEST_OPERATOR(Geglu, ExerciseSeparate<Gelu>, 16384);
TEST_OPERATOR(PackedGeglu, ExercisePacked<Gelu>, 16384);

TEST_P(Swiglu, TakesSlicesOfOneTensor) {
  OpTester test = MakeTester();
  const Tensor up_then_gate = test.Normal(kBF16, {5, 96});
  Silu::Forward args = kForward.Defaults();
  args.up = Slice(up_then_gate, 1, 0, 48);
  args.gate = Slice(up_then_gate, 1, 48, 48);
  args.y = args.gate;
  CheckBothDirections<Silu>(test, args);
}

TEST_P(Swiglu, StaysFiniteAtExtremeGates) {
  for (const Dtype dtype : kFloatDtypes) {
    OpTester test = MakeTester();
    Silu::Forward args = kForward.Defaults();
    args.gate = test.Input(dtype, {3, 8}, {-1e4, -200, -30, -1e-4, 0, 30, 200, 1e4});
    args.up = test.Normal(dtype, {3, 8}, 0, 0.5);
    args.y = test.OutputLike(args.up);
    CheckBothDirections<Silu>(test, args);
  }
}

TEST_P(Swiglu, RefusesBadArguments) {
  OpTester test = MakeTester();
  const Silu::Forward separate = DrawForward<Silu>(test, kBF16, {4, 16}, false);
  const Silu::Forward packed = DrawForward<Silu>(test, kBF16, {4, 16}, true);
  EXPECT_INVALID(test, kForward, separate, up, kAbsent);
  EXPECT_INVALID(test, kForward, separate, gate_up, packed.gate_up);
  EXPECT_INVALID(test, kForward, separate, y, kAbsent);
  EXPECT_INVALID(test, kForward, packed, gate_up, Slice(packed.gate_up, 1, 0, 31));

  const Silu::Backward backward = DrawBackward<Silu>(test, separate);
  EXPECT_INVALID(test, kBackward, backward, dy, kAbsent);
  EXPECT_INVALID(test, kBackward, backward, dup, backward.dgate);
  EXPECT_INVALID(test, kBackward, backward, dgate_up, test.OutputLike(packed.gate_up));
}

TEST_P(PackedSwiglu, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  OpTester test = MakeTester({.batch_rows = 87384});
  ExercisePacked<Silu>(test, kBF16, {kTailRows, 12288});
}

TEST_P(Geglu, StaysFiniteAtGatesWhoseSquaresOverflow) {
  for (const stepfuse_approximation form :
       {STEPFUSE_APPROXIMATION_NONE, STEPFUSE_APPROXIMATION_TANH}) {
    for (const Dtype dtype : {kF32, kBF16}) {
      OpTester test = MakeTester();
      Gelu::Forward args = kGegluForward.Defaults();
      args.gate = test.Input(dtype, {3, 8}, {-1e30, -200, -6, -1e-4, 0, 6, 200, 1e30});
      args.up = test.Normal(dtype, {3, 8}, 0, 0.5);
      args.y = test.OutputLike(args.up);
      args.approximate = form;
      CheckBothDirections<Gelu>(test, args);
    }
  }
}

TEST_P(PackedGeglu, RefusesAnUnknownApproximation) {
  OpTester test = MakeTester();
  const Gelu::Forward args = DrawForward<Gelu>(test, kBF16, {4, 16}, true);
  EXPECT_INVALID(test, kGegluForward, args, approximate, 2);
}

}  // namespace
}  // namespace stepfuse::test
