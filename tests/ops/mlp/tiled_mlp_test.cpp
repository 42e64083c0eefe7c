#include "ops/mlp/activation_reference.h"
#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_tiled_mlp_forward_args;
using BackwardArgs = stepfuse_tiled_mlp_backward_args;

// The header's limit on how often a 16-bit weight gradient is rounded.
constexpr int64_t kMostRoundings = 8;

struct MlpReference {
  Refs y;
  Refs dx;
  Refs dgate_weight;
  Refs dup_weight;
  Refs ddown_weight;
};

// The gate is itself a sum, so its size carries over: by the slope to the value, and to the slope
// by the second derivative, which is below 1.
std::array<Ref, 2> Activate(stepfuse_activation activation, Ref gate) {
  auto [value, slope] = ValueAndSlope(activation, gate.value);
  value.size += std::abs(slope.value) * gate.size;
  slope.size += gate.size;
  return {value, slope};
}

// With `rounded`, every intermediate result and as many tile sums as are allowed are rounded.
// Without dy, only y is made.
MlpReference Reference(const OpTester& test, const BackwardArgs& args, bool rounded) {
  const int64_t hidden = Width(args.x), intermediate = Width(args.down_weight);
  const int64_t rows = Count(args.x) / hidden, weights = hidden * intermediate;
  const Values x = test.Before(args.x);
  const Values dy = test.BeforeOr(args.dy, 0, 0);
  const Values gate_weight = test.Before(args.gate_weight);
  const Values up_weight = test.Before(args.up_weight);
  const Values down_weight = test.Before(args.down_weight);
  const auto stored = [&](Ref value) { return rounded ? Round(args.x.dtype, value) : value; };
  const auto round_sums = [](const Tensor& gradient, Refs& sums) {
    if (!IsGiven(gradient)) return;
    for (Ref& sum : sums) sum = Round(gradient.dtype, sum);
  };

  MlpReference result{Refs(x.size()), Refs(x.size()),
                      test.StartOfSum(args.dgate_weight, weights, args.accumulate),
                      test.StartOfSum(args.dup_weight, weights, args.accumulate),
                      test.StartOfSum(args.ddown_weight, weights, args.accumulate)};
  const int64_t tile_rows = (rows + kMostRoundings - 1) / kMostRoundings;
  for (int64_t row = 0; row < rows; ++row) {
    if (rounded && row % tile_rows == 0) {
      round_sums(args.dgate_weight, result.dgate_weight);
      round_sums(args.dup_weight, result.dup_weight);
      round_sums(args.ddown_weight, result.ddown_weight);
    }
    const int64_t first = row * hidden;
    Refs dx_by_gate(hidden), dx_by_up(hidden);
    for (int64_t j = 0; j < intermediate; ++j) {
      Ref gate, up, dproduct;
      for (int64_t h = 0; h < hidden; ++h) {
        gate += x[first + h] * gate_weight[j * hidden + h];
        up += x[first + h] * up_weight[j * hidden + h];
      }
      const auto [value, slope] = Activate(args.activation, stored(gate));
      const Ref product = stored(value * stored(up));
      if (!IsGiven(args.dy)) {
        for (int64_t h = 0; h < hidden; ++h) {
          result.y[first + h] += product * down_weight[h * intermediate + j];
        }
        continue;
      }
      for (int64_t h = 0; h < hidden; ++h) {
        dproduct += dy[first + h] * down_weight[h * intermediate + j];
      }
      const Ref dgate = stored(stored(dproduct) * stored(up) * slope);
      const Ref dup = stored(stored(dproduct) * value);
      for (int64_t h = 0; h < hidden; ++h) {
        dx_by_gate[h] += dgate * gate_weight[j * hidden + h];
        dx_by_up[h] += dup * up_weight[j * hidden + h];
        result.dgate_weight[j * hidden + h] += dgate * x[first + h];
        result.dup_weight[j * hidden + h] += dup * x[first + h];
        result.ddown_weight[h * intermediate + j] += product * dy[first + h];
      }
    }
    for (int64_t h = 0; h < hidden; ++h) result.dx[first + h] = stored(dx_by_gate[h]) + dx_by_up[h];
  }
  return result;
}

void Verify(OpTester& test, const BackwardArgs& args, const Tensor& y) {
  const MlpReference want = Reference(test, args, false);
  const MlpReference rounded = args.x.dtype == kF32 ? MlpReference{} : Reference(test, args, true);
  test.ExpectClose(y, want.y, rounded.y);
  test.ExpectClose(args.dx, want.dx, rounded.dx);
  test.ExpectClose(args.dgate_weight, want.dgate_weight, rounded.dgate_weight);
  test.ExpectClose(args.dup_weight, want.dup_weight, rounded.dup_weight);
  test.ExpectClose(args.ddown_weight, want.ddown_weight, rounded.ddown_weight);
}

void VerifyForward(OpTester& test, const ForwardArgs& args);
void VerifyBackward(OpTester& test, const BackwardArgs& args) { Verify(test, args, kAbsent); }

const auto kForward = OPERATOR(tiled_mlp_forward, VerifyForward, INPUT(x), INPUT(gate_weight),
                               INPUT(up_weight), INPUT(down_weight), OUTPUT(y),
                               OPTION(activation, STEPFUSE_ACTIVATION_SILU), OPTION(tile_rows, 0));

const auto kBackward = OPERATOR(
    tiled_mlp_backward, VerifyBackward, INPUT(dy), INPUT(x), INPUT(gate_weight), INPUT(up_weight),
    INPUT(down_weight), OUTPUT(dx), OUTPUT(dgate_weight), OUTPUT(dup_weight), OUTPUT(ddown_weight),
    OPTION(activation, STEPFUSE_ACTIVATION_SILU), OPTION(tile_rows, 0), OPTION(accumulate, 0));

void VerifyForward(OpTester& test, const ForwardArgs& args) {
  Verify(test, kBackward.From(kForward(args)), args.y);
}

ForwardArgs DrawForward(OpTester& test, Dtype dtype, const Shape& shape, int64_t intermediate) {
  const int64_t hidden = shape.back();
  ForwardArgs args = kForward.Defaults();
  args.x = test.Normal(dtype, shape, 0.1);
  args.gate_weight = test.Normal(dtype, {intermediate, hidden}, 0, 1.5 / std::sqrt(hidden));
  args.up_weight = test.Normal(dtype, {intermediate, hidden}, 0, 1 / std::sqrt(hidden));
  args.down_weight = test.Normal(dtype, {hidden, intermediate}, 0, 1 / std::sqrt(intermediate));
  args.y = test.OutputOver({args.x});
  args.activation = test.random().Between(STEPFUSE_ACTIVATION_SILU, STEPFUSE_ACTIVATION_GELU_TANH);
  return args;
}

BackwardArgs DrawBackward(OpTester& test, const ForwardArgs& forward) {
  BackwardArgs args = kBackward.From(kForward(forward));
  args.dy = test.Normal(args.x.dtype, ShapeOf(args.x), 0, 0.25);
  args.accumulate = test.random().Chance();
  const auto gradient_of = [&](const Tensor& weight) {
    if (!test.Gives()) return kAbsent;
    return test.ParameterGradient(weight.dtype, ShapeOf(weight), args.accumulate);
  };
  if (test.Gives()) args.dx = test.OutputOver({args.dy});
  args.dgate_weight = gradient_of(args.gate_weight);
  args.dup_weight = gradient_of(args.up_weight);
  args.ddown_weight = gradient_of(args.down_weight);
  return args;
}

void CheckBothDirections(OpTester& test, const ForwardArgs& forward) {
  test.Check(kForward(forward));
  test.Rewind();
  test.Check(kBackward(DrawBackward(test, forward)));
}

void ExerciseMlp(OpTester& test, Dtype dtype, const Shape& shape) {
  Random& random = test.random();
  const bool is_large = Count(shape) > 20000;
  ForwardArgs args = DrawForward(test, dtype, shape, is_large ? 7 : random.OneOf({1, 7, 16, 40}));
  args.tile_rows = is_large ? 0 : random.OneOf({0, 0, 1, 5, 32, 1000});
  CheckBothDirections(test, args);
}

TEST_OPERATOR(TiledMlp, ExerciseMlp, 256);

TEST_P(TiledMlp, TakesAnyTileInPlace) {
  uint64_t seed = 0;
  for (const int64_t tile_rows : {0, 1, 37, 128, 299, 300, 301}) {
    for (const double share : {0.0, 0.001, 0.6, 1.0}) {
      OpTester test = MakeTester({.seed = ++seed, .workspace_share = share});
      // Hundreds of tiles would take minutes under the sanitizers.
      const Shape shape = {3, tile_rows == 1 ? 3 : 100, 16};
      ForwardArgs forward = DrawForward(test, kFloatDtypes[seed % 3], shape, 24);
      forward.tile_rows = tile_rows;
      forward.y = forward.x;
      test.Check(kForward(forward));
      test.Rewind();
      BackwardArgs backward = DrawBackward(test, forward);
      backward.dx = backward.dy;
      test.Check(kBackward(backward));
    }
  }
}

TEST_P(TiledMlp, TakesAnIntermediateSizeWhoseRowsArePadded) {
  OpTester test = MakeTester({.workspace_share = 0});
  CheckBothDirections(test, DrawForward(test, kBF16, {70, 8}, 1030));
}

TEST_P(TiledMlp, TakesWeightsThatAreHalvesOfOneTensor) {
  OpTester test = MakeTester();
  ForwardArgs args = DrawForward(test, kBF16, {9, 32}, 24);
  const Tensor gate_up = test.Normal(kBF16, {48, 32}, 0, 0.2);
  args.gate_weight = Slice(gate_up, 0, 0, 24);
  args.up_weight = Slice(gate_up, 0, 24, 24);
  CheckBothDirections(test, args);
}

TEST_P(TiledMlp, GivesAnySetOfGradients) {
  for (uint64_t wanted = 0; wanted < 16; ++wanted) {
    OpTester test = MakeTester({.seed = wanted, .workspace_share = 0});
    BackwardArgs args = DrawBackward(test, DrawForward(test, kBF16, {150, 16}, 24));
    if ((wanted & 1) == 0) args.dx = kAbsent;
    if ((wanted & 2) == 0) args.dgate_weight = kAbsent;
    if ((wanted & 4) == 0) args.dup_weight = kAbsent;
    if ((wanted & 8) == 0) args.ddown_weight = kAbsent;
    test.Check(kBackward(args));
  }
}

// The gate is 32, where SiLU is the identity, and up is 1 / 32, so each row adds 1 to each sum.
// Sums of single rows in bf16 would stall at 256.
TEST_P(TiledMlp, DoesNotStallOnASumOfSmallTiles) {
  OpTester test = MakeTester({.workspace_share = 0});
  BackwardArgs args = kBackward.Defaults();
  args.x = args.dy = test.Input(kBF16, {4096, 8}, {1});
  args.gate_weight = test.Input(kBF16, {8, 8}, {4});
  args.up_weight = args.down_weight = test.Input(kBF16, {8, 8}, {1.0 / 256});
  args.ddown_weight = test.OutputLike(args.down_weight);
  args.tile_rows = 1;
  test.Check(kBackward(args));
  test.ExpectValues(args.ddown_weight, {4096});
}

TEST_P(TiledMlp, NeedsScratchForOneTileOnly) {
  const auto size_for = [this](int64_t rows, Dtype gradient, int64_t tile_rows) {
    BackwardArgs args = kBackward.Defaults();
    args.x = args.dy = args.dx = DenseView(nullptr, kBF16, {rows, 4096});
    args.gate_weight = args.up_weight = DenseView(nullptr, kBF16, {12288, 4096});
    args.down_weight = DenseView(nullptr, kBF16, {4096, 12288});
    args.dgate_weight = WithDtype(args.gate_weight, gradient);
    args.tile_rows = tile_rows;
    stepfuse_workspace_size size{};
    EXPECT_EQ(kBackward.workspace(device().abi_backend(), &args, &size), STEPFUSE_OK);
    return size;
  };
  constexpr uint64_t kRowBytes = 3 * 12288 * 2, kForGemms = 33 << 20;
  EXPECT_LE(size_for(1 << 20, kF32, 0).preferred_bytes, 4096 * kRowBytes + kForGemms);
  EXPECT_GE(size_for(1 << 20, kF32, 0).preferred_bytes, 2048 * kRowBytes);
  EXPECT_LE(size_for(1 << 20, kF32, 512).preferred_bytes, 512 * kRowBytes + kForGemms);
  EXPECT_LE(size_for(1 << 20, kF32, 0).least_bytes, 65 * kRowBytes);
  EXPECT_GE(size_for(32768, kBF16, 512).least_bytes, 32768 / 8 * kRowBytes);
}

TEST_P(TiledMlp, RefusesBadArguments) {
  OpTester test = MakeTester();
  const ForwardArgs args = DrawForward(test, kBF16, {4, 16}, 24);
  EXPECT_INVALID(test, kForward, args, x, test.Normal(kBF16, {4, 0}));
  EXPECT_INVALID(test, kForward, args, gate_weight, test.Normal(kBF16, {0, 16}));
  EXPECT_INVALID(test, kForward, args, up_weight, kAbsent);
  EXPECT_INVALID(test, kForward, args, up_weight, test.Normal(kF32, {24, 16}));
  EXPECT_INVALID(test, kForward, args, down_weight, args.up_weight);
  EXPECT_INVALID(test, kForward, args, y, kAbsent);
  EXPECT_INVALID(test, kForward, args, activation, 3);
  EXPECT_INVALID(test, kForward, args, tile_rows, -1);
  EXPECT_UNSUPPORTED(test, kForward, args, x, FirstRowRepeated(args.x));
  EXPECT_UNSUPPORTED(test, kForward, args, down_weight, Transposed(args.up_weight));

  const BackwardArgs backward = DrawBackward(test, args);
  EXPECT_INVALID(test, kBackward, backward, dy, kAbsent);
  EXPECT_INVALID(test, kBackward, backward, dx, backward.x);
  EXPECT_INVALID(test, kBackward, backward, dup_weight, backward.dgate_weight);
  EXPECT_INVALID(test, kBackward, backward, ddown_weight, test.Output(kF16, {16, 24}));
  EXPECT_UNSUPPORTED(test, kBackward, backward, dy, FirstRowRepeated(backward.dy));
}

}  // namespace
}  // namespace stepfuse::test
