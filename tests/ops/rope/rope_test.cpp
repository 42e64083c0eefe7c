#include "ops/rope/rope_reference.h"
#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_rope_forward_args;
using BackwardArgs = stepfuse_rope_backward_args;

void ExpectRotated(OpTester& test, const Rotation& rotation, const Tensor& in, const Tensor& out,
                   Direction direction) {
  if (!IsGiven(out)) return;
  test.ExpectClose(out, Rotate(test, rotation, in, AsRefs(test.Before(in)), direction));
}

void VerifyForward(OpTester& test, const ForwardArgs& args) {
  const Rotation rotation = WithRotation(args, Rotation{});
  ExpectRotated(test, rotation, args.q, args.q_out, Direction::kForward);
  ExpectRotated(test, rotation, args.k, args.k_out, Direction::kForward);
}

void VerifyBackward(OpTester& test, const BackwardArgs& args) {
  const Rotation rotation = WithRotation(args, Rotation{});
  ExpectRotated(test, rotation, args.dq_out, args.dq, Direction::kBackward);
  ExpectRotated(test, rotation, args.dk_out, args.dk, Direction::kBackward);
}

const auto kForward = OPERATOR(
    rope_forward, VerifyForward, INPUT(q), INPUT(k), INPUT(cos), INPUT(sin), INPUT(positions),
    OUTPUT(q_out), OUTPUT(k_out), OPTION(style, STEPFUSE_ROPE_HALF), OPTION(rotary_dim, 0),
    OPTION(time_pairs, 0), OPTION(height_pairs, 0), OPTION(width_pairs, 0), OPTION(full_width, 0));

const auto kBackward =
    OPERATOR(rope_backward, VerifyBackward, INPUT(dq_out), INPUT(dk_out), INPUT(cos), INPUT(sin),
             INPUT(positions), OUTPUT(dq), OUTPUT(dk), OPTION(style, STEPFUSE_ROPE_HALF),
             OPTION(rotary_dim, 0), OPTION(time_pairs, 0), OPTION(height_pairs, 0),
             OPTION(width_pairs, 0), OPTION(full_width, 0));

ForwardArgs DrawForward(OpTester& test, const Tensor& q, const Tensor& k, TableForm form = {}) {
  ForwardArgs args = WithRotation(DrawRotation(test, q, form), kForward.Defaults());
  args.q = q;
  args.k = k;
  args.q_out = test.OutputOver({q}, Layout::kHeads);
  if (IsGiven(k)) args.k_out = test.OutputOver({k}, Layout::kHeads);
  return args;
}

// The forward pass's inputs serve as the upstream gradients.
void CheckBothDirections(OpTester& test, const ForwardArgs& forward) {
  test.Check(kForward(forward));
  test.Rewind();

  BackwardArgs args = WithRotation(forward, kBackward.Defaults());
  if (test.Gives(0.8)) {
    args.dq_out = forward.q;
    args.dq = forward.q_out;
  }
  args.dk_out = forward.k;
  if (test.Gives(0.8)) args.dk = forward.k_out;
  test.Check(kBackward(args));
}

void ExerciseRope(OpTester& test, Dtype dtype, const Shape& shape) {
  const Tensor q = DrawHeads(test, dtype, shape);
  const Tensor k = test.Gives() ? DrawHeads(test, dtype, shape) : kAbsent;
  CheckBothDirections(test, DrawForward(test, q, k));
}

constexpr TableForm kOtherForms[] = {{.full_width = true},
                                     {.sections = true},
                                     {.complex = true},
                                     {.full_width = true, .sections = true},
                                     {.full_width = true, .sections = true, .complex = true}};

void ExerciseOtherForms(OpTester& test, Dtype dtype, const Shape& shape) {
  const TableForm form = kOtherForms[test.random().Between(0, std::ssize(kOtherForms) - 1)];
  const Tensor q = DrawHeads(test, dtype, shape);
  const Tensor k = test.Gives() ? DrawHeads(test, dtype, shape) : kAbsent;
  CheckBothDirections(test, DrawForward(test, q, k, form));
}

TEST_OPERATOR(Rope, ExerciseRope, 2560);
TEST_OPERATOR(RopeTableForms, ExerciseOtherForms, 2560);

TEST_P(Rope, RotatesSlicesOfPackedQkvInPlace) {
  for (const int64_t head_dim : {6, 128}) {
    OpTester test = MakeTester();
    const Tensor qkv = test.Normal(kBF16, {2, 5, 9 + 3 + 3, head_dim});
    ForwardArgs args = DrawForward(test, Slice(qkv, 2, 0, 9), Slice(qkv, 2, 9, 3));
    args.q_out = args.q;
    args.k_out = args.k;
    CheckBothDirections(test, args);
  }
}

TEST_P(Rope, GivesNanForPositionsOutsideTheTable) {
  for (const int64_t head_dim : {10, 64}) {
    OpTester test = MakeTester();
    ForwardArgs args = kForward.Defaults();
    args.q = test.Normal(kBF16, {5, 3, head_dim});
    args.q_out = test.OutputLike(args.q);
    args.rotary_dim = head_dim == 10 ? 6 : 32;
    args.cos = test.Normal(kF32, {4, args.rotary_dim / 2});
    args.sin = test.Normal(kF32, {4, args.rotary_dim / 2});
    args.positions = test.Input(kI64, {5}, {3, 4, -1, 0x1p32 + 1, 0});
    test.AllowNan();
    CheckBothDirections(test, args);
  }
}

TEST_P(Rope, RefusesBadArguments) {
  OpTester test = MakeTester();
  const Tensor q = test.Normal(kBF16, {2, 5, 16, 16});
  const ForwardArgs args = DrawForward(test, q, test.Normal(kBF16, {2, 5, 3, 16}));
  EXPECT_INVALID(test, kForward, args, rotary_dim, 7);
  EXPECT_INVALID(test, kForward, args, rotary_dim, 18);
  EXPECT_INVALID(test, kForward, args, rotary_dim, -2);
  EXPECT_INVALID(test, kForward, args, style, 2);
  EXPECT_INVALID(test, kForward, args, k, Slice(args.k, 1, 0, 4));
  EXPECT_INVALID(test, kForward, args, k, WithDtype(args.k, kF16));
  EXPECT_INVALID(test, kForward, args, k_out, kAbsent);
  EXPECT_INVALID(test, kForward, args, sin, kAbsent);
  EXPECT_INVALID(test, kForward, args, positions, test.Input(kI32, {3, 5}, {0}));
  EXPECT_UNSUPPORTED(test, kForward, args, q, Transposed(q));
}

TEST_P(Rope, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  OpTester test = MakeTester({.batch_rows = 524296});
  CheckBothDirections(test, DrawForward(test, test.Normal(kBF16, {kTailRows, 32, 128}), kAbsent));
}

// Whole heads of 128 channels, rotated by dense tables of `shape`.
ForwardArgs DenseForward(OpTester& test, Dtype dtype, const Shape& shape,
                         stepfuse_rope_style style) {
  ForwardArgs args = kForward.Defaults();
  args.q = test.Normal(dtype, {2, 5, 5, 128});
  args.k = test.Normal(dtype, {2, 5, 2, 128});
  args.q_out = test.OutputLike(args.q);
  args.k_out = test.OutputLike(args.k);
  args.cos = test.Normal(test.random().ParameterDtype(dtype), shape);
  args.sin = test.Normal(args.cos.dtype, shape);
  args.style = style;
  return args;
}

ForwardArgs WithSections(ForwardArgs args, const Shape& sections) {
  args.time_pairs = sections[0];
  args.height_pairs = sections[1];
  args.width_pairs = sections[2];
  return args;
}

TEST_P(RopeTableForms, TakesEachFormInBothStyles) {
  uint64_t seed = 0;
  for (const TableForm form : kOtherForms) {
    for (const auto style : {STEPFUSE_ROPE_HALF, STEPFUSE_ROPE_INTERLEAVED}) {
      for (const Dtype dtype : kFloatDtypes) {
        for (const int64_t head_dim : {2, 22, 128}) {
          OpTester test = MakeTester({.seed = ++seed, .all_tensors = false});
          ForwardArgs args =
              DrawForward(test, test.Normal(dtype, {2, 5, 3, head_dim}), kAbsent, form);
          args.style = style;
          CheckBothDirections(test, args);
        }
      }
    }
  }
}

// The first are Qwen2-VL's.
TEST_P(RopeTableForms, ReadsEachSectionFromItsPlane) {
  uint64_t seed = 0;
  for (const Shape& sections : {Shape{16, 24, 24},
                                {24, 20, 20},
                                {21, 22, 21},
                                {1, 1, 62},
                                {0, 32, 32},
                                {31, 0, 33},
                                {64, 0, 0},
                                {0, 0, 64}}) {
    for (const auto style : {STEPFUSE_ROPE_HALF, STEPFUSE_ROPE_INTERLEAVED}) {
      for (const int64_t columns : {64, 128}) {
        OpTester test = MakeTester({.seed = ++seed});
        const Shape tables = {3, test.random().Between(1, 2), 6, columns};
        ForwardArgs args =
            WithSections(DenseForward(test, kFloatDtypes[seed % 3], tables, style), sections);
        args.full_width = columns == 128;
        CheckBothDirections(test, args);
        args.positions = test.Input(kI32, {2, 5}, test.random().Integers(10, 0, 5));
        CheckBothDirections(test, args);
      }
    }
  }
}

// A row beyond one plane's last is the next plane's first.
TEST_P(RopeTableForms, GivesNanForPositionsOutsideTheTable) {
  for (const TableForm form : kOtherForms) {
    OpTester test = MakeTester();
    ForwardArgs args = DrawForward(test, test.Normal(kBF16, {4, 3, 64}), kAbsent, form);
    const double rows = args.cos.shape[args.cos.rank - 2];
    args.positions = test.Input(kI64, {4}, {rows - 1, rows, -1, 0x1p32});
    test.AllowNan();
    CheckBothDirections(test, args);
  }
}

TEST_P(RopeTableForms, RefusesBadArguments) {
  OpTester test = MakeTester();
  const auto with_tables = [&](const Shape& shape) {
    return DenseForward(test, kBF16, shape, STEPFUSE_ROPE_HALF);
  };
  const auto expect_invalid = [&](const ForwardArgs& args, const char* culprit) {
    test.ExpectRefused(kForward(args), STEPFUSE_INVALID_ARGUMENT, culprit);
  };
  ForwardArgs full_width = with_tables({5, 128});
  expect_invalid(full_width, "cos");
  full_width.full_width = 1;
  EXPECT_INVALID(test, kForward, full_width, sin, Slice(full_width.sin, 1, 0, 64));
  expect_invalid(with_tables({5, 96}), "cos");

  const Shape sections = {16, 24, 24};
  const ForwardArgs planes = with_tables({3, 2, 5, 64});
  expect_invalid(planes, "cos");
  for (const Shape& shape : {Shape{2, 5, 64}, {2, 2, 5, 64}, {3, 3, 5, 64}, {3, 2, 4, 64}}) {
    expect_invalid(WithSections(with_tables(shape), sections), "cos");
  }
  expect_invalid(WithSections(planes, {16, 24, 23}), "width_pairs");
  expect_invalid(WithSections(planes, {32, 48, 48}), "width_pairs");
  expect_invalid(WithSections(planes, {-8, 48, 24}), "time_pairs");
  // These add up to 64 only by wrapping round.
  expect_invalid(WithSections(planes, {INT64_MAX, INT64_MAX, 66}), "time_pairs");
}

}  // namespace
}  // namespace stepfuse::test
