#include "ops/mlp/tiled_mlp_reference.h"

#include "ops/mlp/activation_reference.h"

namespace stepfuse::test {
namespace {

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

}  // namespace

void VerifyMlpForward(OpTester& test, const stepfuse_tiled_mlp_forward_args& args) {
  Verify(test, WithMlp(args, BackwardArgs{}), args.y);
}

void VerifyMlpBackward(OpTester& test, const BackwardArgs& args) { Verify(test, args, kAbsent); }

}  // namespace stepfuse::test
