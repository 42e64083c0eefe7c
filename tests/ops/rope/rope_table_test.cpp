#include <numbers>

#include "support/suite.h"

namespace stepfuse::test {
namespace {

using TableArgs = stepfuse_rope_table_args;

constexpr double kTurn = 2 * std::numbers::pi;

// How much of pair `i`'s frequency is divided by `factor`, from 0 to 1.
double ScaledShare(const TableArgs& args, int64_t i, double frequency) {
  const double dim = 2 * Width(args.cos);
  const double length = args.original_max_position_embeddings;
  if (args.scaling == STEPFUSE_ROPE_SCALING_LLAMA3) {
    const double turns = length * frequency / kTurn;
    const double low = args.low_freq_factor, high = args.high_freq_factor;
    return 1 - std::clamp((turns - low) / (high - low), 0.0, 1.0);
  }
  if (args.scaling == STEPFUSE_ROPE_SCALING_YARN) {
    const auto pair_that_makes = [&](double turns) {
      return dim * std::log(length / (kTurn * turns)) / (2 * std::log(args.theta));
    };
    double low = pair_that_makes(args.beta_fast), high = pair_that_makes(args.beta_slow);
    low = std::max(args.truncate ? std::floor(low) : low, 0.0);
    high = std::min(args.truncate ? std::ceil(high) : high, dim - 1);
    if (low == high) high += 0.001;
    return std::clamp((i - low) / (high - low), 0.0, 1.0);
  }
  return args.scaling == STEPFUSE_ROPE_SCALING_LINEAR ? 1 : 0;
}

double Amplitude(const TableArgs& args) {
  if (args.scaling != STEPFUSE_ROPE_SCALING_YARN) return 1;
  if (args.attention_factor != 0) return args.attention_factor;
  const auto m = [&](double k) { return 1 + 0.1 * k * std::log(std::max(args.factor, 1.0)); };
  const bool has_mscales = args.mscale != 0 && args.mscale_all_dim != 0;
  return has_mscales ? m(args.mscale) / m(args.mscale_all_dim) : m(1);
}

void VerifyTable(OpTester& test, const TableArgs& args) {
  const int64_t pairs = Width(args.cos);
  const Values positions = test.Before(args.positions);
  const double amplitude = Amplitude(args);
  Refs cos(Count(args.cos)), sin(cos.size());
  for (int64_t i = 0; i < pairs; ++i) {
    const double base = std::pow(args.theta, -static_cast<double>(i) / pairs);
    const double share = ScaledShare(args, i, base);
    const double frequency = (1 - share) * base + share * base / args.factor;
    for (int64_t row = 0; row < std::ssize(cos) / pairs; ++row) {
      const double angle = (positions.empty() ? row : positions[row]) * frequency;
      // Near a zero crossing, what counts is that even a float64 angle is a few ulps out.
      const Ref angle_error(0, 1e-14 * std::abs(angle) / kRelativeError);
      cos[row * pairs + i] = amplitude * std::cos(angle) + angle_error;
      sin[row * pairs + i] = amplitude * std::sin(angle) + angle_error;
    }
  }
  test.ExpectClose(args.cos, cos);
  test.ExpectClose(args.sin, sin);
}

const auto kTable = OPERATOR(
    rope_table, VerifyTable, OUTPUT(cos), OUTPUT(sin), INPUT(positions), OPTION(theta, 10000),
    OPTION(scaling, STEPFUSE_ROPE_SCALING_DEFAULT), OPTION(factor, 1),
    OPTION(original_max_position_embeddings, 0), OPTION(low_freq_factor, 1),
    OPTION(high_freq_factor, 4), OPTION(beta_fast, 32), OPTION(beta_slow, 1),
    OPTION(attention_factor, 0), OPTION(mscale, 0), OPTION(mscale_all_dim, 0), OPTION(truncate, 1));

TableArgs Table(OpTester& test, Dtype dtype, const Shape& shape) {
  TableArgs args = kTable.Defaults();
  args.cos = test.Output(dtype, shape);
  args.sin = test.Output(dtype, shape);
  return args;
}

void ExerciseTable(OpTester& test, Dtype dtype, const Shape& shape) {
  Random& random = test.random();
  TableArgs args = Table(test, dtype, shape);
  if (test.Gives(0.5) || shape.size() > 2) {
    const Values positions = random.Integers(Count(Leading(shape)), 0, 131071);
    args.positions = test.Input(random.IndexDtype(), Leading(shape), positions, Layout::kDense);
  }
  args.theta = random.OneOf({1e4, 5e5, 1e6});
  args.scaling = random.Between(STEPFUSE_ROPE_SCALING_DEFAULT, STEPFUSE_ROPE_SCALING_YARN);
  args.factor = random.OneOf({1.0, 4.0, 8.0, 40.0});
  args.original_max_position_embeddings = random.OneOf({64, 8192, 32768});
  args.low_freq_factor = random.OneOf({1.0, 0.5});
  args.high_freq_factor = random.OneOf({4.0, 9.0});
  args.beta_fast = random.OneOf({32.0, 8.0});
  args.beta_slow = random.OneOf({1.0, 2.0});
  args.attention_factor = random.OneOf({0.0, 0.0, 1.3});
  args.mscale = random.OneOf({0.0, 1.2});
  args.mscale_all_dim = random.OneOf({0.0, 0.707});
  args.truncate = random.Chance();
  test.Check(kTable(args));
}

TEST_OPERATOR(RopeTable, ExerciseTable, 256);

TEST_P(RopeTable, KeepsTheAnglesOfALargeContextExact) {
  OpTester test = MakeTester();
  TableArgs args = Table(test, kF32, {131072, 4});
  args.theta = 1e6;
  test.Check(kTable(args));
}

TEST_P(RopeTable, RefusesBadArguments) {
  OpTester test = MakeTester();
  TableArgs args = Table(test, kF32, {4, 8});
  args.scaling = STEPFUSE_ROPE_SCALING_LLAMA3;
  args.original_max_position_embeddings = 8192;
  EXPECT_INVALID(test, kTable, args, sin, kAbsent);
  EXPECT_INVALID(test, kTable, args, sin, args.cos);
  EXPECT_INVALID(test, kTable, args, theta, 0);
  EXPECT_INVALID(test, kTable, args, scaling, 4);
  EXPECT_INVALID(test, kTable, args, factor, 0);
  EXPECT_INVALID(test, kTable, args, original_max_position_embeddings, 0);
  EXPECT_INVALID(test, kTable, args, high_freq_factor, args.low_freq_factor);
}

}  // namespace
}  // namespace stepfuse::test
