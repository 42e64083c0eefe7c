// The sum of squares, the clip factor and AdamW.
#include <numeric>
#include <utility>

#include "support/suite.h"

namespace stepfuse::test {
namespace {

using SumSquaresArgs = stepfuse_sum_squares_args;
using ClipArgs = stepfuse_clip_factor_args;
using AdamwArgs = stepfuse_adamw_args;

double Sum(const Values& values) { return std::accumulate(values.begin(), values.end(), 0.0); }

void VerifySumSquares(OpTester& test, const SumSquaresArgs& args) {
  Refs sum = test.StartOfSum(args.out, 1, args.accumulate);
  for (const double x : test.Before(args.x)) sum[0] += x * x;
  test.ExpectClose(args.out, sum);
}

void VerifyClip(OpTester& test, const ClipArgs& args) {
  const double scale = test.Before(args.grad_scale);
  const double norm = scale * std::sqrt(Sum(test.Before(args.sum_squares)));
  const bool skip = !std::isfinite(norm);
  const double clip = args.max_norm > 0 ? std::min(1.0, args.max_norm / (norm + 1e-6)) : 1;
  test.ExpectClose(args.norm, {norm});
  test.ExpectClose(args.factor, {skip ? 0 : scale * clip});
  test.ExpectValues(args.skip, {skip ? 1.0 : 0.0});
  test.ExpectValues(args.step, {test.BeforeOr(args.step, 1, 0)[0] + (skip ? 0 : 1)});
}

constexpr int64_t kBlock = STEPFUSE_ADAMW_BLOCK_SIZE;

struct Moments {
  Values m;
  Values v;
};

// What the moments stand for, in whatever dtype they are stored.
Moments ReadMoments(const OpTester& test, const AdamwArgs& args, Moment moment = Moment::kAfter) {
  const auto read = [&](const Tensor& view) {
    return moment == Moment::kAfter ? test.After(view) : test.Before(view);
  };
  Values m = read(args.exp_avg), v = read(args.exp_avg_sq);
  if (args.exp_avg.dtype != kI8) return {m, v};
  const Values m_scale = read(args.exp_avg_scale), v_scale = read(args.exp_avg_sq_scale);
  for (size_t i = 0; i < m.size(); ++i) {
    const double octave = std::floor(v[i] / 8);
    v[i] = v_scale[i / kBlock] * std::exp2(octave) * (1 + v[i] / 8 - octave);
    m[i] *= m_scale[i / kBlock] * std::sqrt(v[i]);
  }
  return {m, v};
}

// Each moment is within a step of its code, and the scales leave no range unused.
void VerifyInt8Moments(OpTester& test, const AdamwArgs& args, const Refs& m, const Refs& v) {
  const Moments got = ReadMoments(test, args);
  const Values m_codes = test.After(args.exp_avg), v_codes = test.After(args.exp_avg_sq);
  const Values m_scales = test.After(args.exp_avg_scale);
  const Values v_scales = test.After(args.exp_avg_sq_scale);
  for (size_t block = 0; block < m_scales.size(); ++block) {
    const double m_scale = m_scales[block], v_scale = v_scales[block];
    const size_t begin = block * kBlock, end = std::min(begin + kBlock, m.size());
    const auto fail = [&](const std::string& what) {
      test.Fail(what + " in block " + std::to_string(block));
    };
    const auto finite = [](const Ref& ref) { return std::isfinite(static_cast<float>(ref.value)); };
    if (!std::all_of(v.begin() + begin, v.begin() + end, finite)) {
      if (!std::isnan(v_scale)) return fail("a v that is not finite is hidden");
      continue;
    }
    double largest_m_code = 0, largest_v_code = -128;
    for (size_t i = begin; i < end; ++i) {
      const double want_v = std::max(v[i].value, v_scale * 0x1p-16);
      const double v_step = std::exp2(std::floor(std::log2(want_v))) / 8;
      const double m_step = m_scale * std::sqrt(got.v[i]);
      if (!(std::abs(got.v[i] - want_v) <= v_step + kRelativeError * want_v))
        return fail("exp_avg_sq is wrong");
      if (!(std::abs(got.m[i] - m[i].value) <= m_step + kRelativeError * m[i].size))
        return fail("exp_avg is wrong");
      largest_m_code = std::max(largest_m_code, std::abs(m_codes[i]));
      largest_v_code = std::max(largest_v_code, v_codes[i]);
    }
    if (std::exp2(std::ilogb(v_scale)) != v_scale || (largest_v_code < 119 && v_scale > 0x1p-110))
      return fail("exp_avg_sq_scale is wrong");
    if (largest_m_code != 127 && m_scale > 1e-30) return fail("exp_avg_scale is wrong");
  }
}

void VerifyAdamw(OpTester& test, const AdamwArgs& args) {
  if (test.Before(args.skip) != 0) {
    for (const Tensor& view : {args.param, args.master, args.exp_avg, args.exp_avg_sq,
                               args.exp_avg_scale, args.exp_avg_sq_scale}) {
      if (test.Bits(view) != test.Bits(view, Moment::kBefore)) test.Fail("a skipped step wrote");
    }
    return;
  }
  const double lr = test.Before(args.lr), step = test.Before(args.step);
  const double grad_factor = test.Before(args.grad_factor);
  const double m_correction = 1 - std::pow(args.beta1, step);
  const double v_correction = 1 - std::pow(args.beta2, step);
  const Tensor& weights = IsGiven(args.master) ? args.master : args.param;
  const Values grad = test.Before(args.grad);
  Refs p = AsRefs(test.Before(weights));
  const Moments before = ReadMoments(test, args, Moment::kBefore);
  Refs m = AsRefs(before.m);
  Refs v = AsRefs(before.v);
  const Values followed = args.follow_param != 0 ? test.Before(args.param) : Values{};
  for (size_t i = 0; i < followed.size(); ++i) {
    if (followed[i] != Round(args.param.dtype, p[i].value)) p[i] = followed[i];
  }
  for (size_t i = 0; i < grad.size(); ++i) {
    const double g = grad[i] * grad_factor;
    m[i] = args.beta1 * m[i] + (1 - args.beta1) * g;
    v[i] = args.beta2 * v[i] + (1 - args.beta2) * g * g;
    p[i] = p[i] * (1 - lr * args.weight_decay) -
           lr * m[i] / m_correction / (std::sqrt(v[i].value / v_correction) + args.eps);
  }
  const auto expect_state = [&](const Tensor& view, const Refs& want) {
    test.ExpectClose(view, want, view.dtype == kBF16 ? 1 : 0.5);
  };
  expect_state(weights, p);
  if (args.exp_avg.dtype == kI8) {
    VerifyInt8Moments(test, args, m, v);
  } else {
    expect_state(args.exp_avg, m);
    expect_state(args.exp_avg_sq, v);
  }
  if (IsGiven(args.master)) {
    Values param = test.After(args.master);
    for (double& value : param) value = Round(args.param.dtype, value);
    test.ExpectValues(args.param, param);
  }
}

const auto kSumSquares =
    OPERATOR(sum_squares, VerifySumSquares, INPUT(x), OUTPUT(out), OPTION(accumulate, 0));

const auto kClip =
    OPERATOR(clip_factor, VerifyClip, INPUT(sum_squares), OPTION(grad_scale, 1),
             OPTION(max_norm, 0), OUTPUT(norm), OUTPUT(factor), OUTPUT(skip), OUTPUT(step));

const auto kAdamw =
    OPERATOR(adamw, VerifyAdamw, OUTPUT(param), OUTPUT(master), INPUT(grad), OUTPUT(exp_avg),
             OUTPUT(exp_avg_sq), OPTION(lr, 1e-3), OPTION(step, 1), OPTION(grad_factor, 1),
             OPTION(skip, 0), OPTION(beta1, 0.9), OPTION(beta2, 0.999), OPTION(eps, 1e-8),
             OPTION(weight_decay, 0.01), OPTION(seed, 0), OPTION(first_index, 0),
             OPTION(follow_param, 0), OUTPUT(exp_avg_scale), OUTPUT(exp_avg_sq_scale));

SumSquaresArgs DrawSumSquares(OpTester& test, Dtype dtype, const Shape& shape) {
  SumSquaresArgs args = kSumSquares.Defaults();
  args.x = test.Normal(dtype, shape, 0, test.random().OneOf({1e-3, 1.0, 300.0}), Layout::kDense);
  args.accumulate = test.random().Chance();
  args.out = args.accumulate ? test.Input(kF32, {}, {2.5}) : test.Output(kF32, {});
  return args;
}

void ExerciseSumSquares(OpTester& test, Dtype dtype, const Shape& shape) {
  test.Check(kSumSquares(DrawSumSquares(test, dtype, shape)));
}

ClipArgs DrawClip(OpTester& test, const Shape& shape) {
  Random& random = test.random();
  ClipArgs args = kClip.Defaults();
  args.sum_squares = test.Normal(kF32, shape, 1, 0.25, Layout::kSpaced);
  args.grad_scale = test.Scalar(random.OneOf({1.0, 0x1p-10}));
  args.max_norm = random.OneOf({0.0, 1e-3, 1.0, 1e6});
  if (test.Gives()) args.norm = test.Output(kF32, {});
  if (test.Gives()) args.factor = test.Output(kF32, {});
  if (test.Gives()) args.skip = test.Output(kI32, {});
  if (test.Gives()) args.step = test.Input(random.IndexDtype(), {}, {41});
  return args;
}

void ExerciseClip(OpTester& test, Dtype /*dtype*/, const Shape& shape) {
  test.Check(kClip(DrawClip(test, shape)));
}

// The weights are small beside the update, so that a wrong update cannot hide in their error bound.
AdamwArgs DrawAdamw(OpTester& test, Dtype dtype, const Shape& shape, bool int8_moments) {
  Random& random = test.random();
  AdamwArgs args = kAdamw.Defaults();
  const auto state = [&](Dtype state_dtype, double mean, double deviation) {
    return test.Normal(state_dtype, shape, mean, deviation, Layout::kDense);
  };
  if (dtype == kF16 || random.Chance()) args.master = state(kF32, 0, 0.02);
  args.follow_param = random.Chance();
  const bool reads_param = !IsGiven(args.master) || args.follow_param != 0;
  args.param = reads_param ? state(dtype, 0, 0.02) : test.Output(dtype, shape, Layout::kDense);
  args.grad = state(random.FloatDtype(), 0, 0.1);
  const double step = random.OneOf({1, 2, 10, 5000});
  const double history = step > 1 ? 1 : 0;
  if (int8_moments) {
    const Shape blocks{(Count(shape) + kBlock - 1) / kBlock};
    for (Tensor* codes : {&args.exp_avg, &args.exp_avg_sq}) {
      Values values(Count(shape));
      for (double& value : values) value = history * random.Between(-128, 127);
      *codes = test.Input(kI8, shape, values, Layout::kDense);
    }
    args.exp_avg_scale = test.Normal(kF32, blocks, 5e-3 * history, 1e-3 * history, Layout::kDense);
    args.exp_avg_sq_scale = test.Input(
        kF32, blocks, {0x1p-20 * history, 0x1p-8 * history, 0x1p-40 * history}, Layout::kDense);
  } else {
    const Dtype moment_dtype = random.OneOf({kF32, kBF16});
    args.exp_avg = state(moment_dtype, 0, 0.03 * history);
    args.exp_avg_sq = state(moment_dtype, 1e-3 * history, 2.5e-4 * history);
  }
  args.step = test.Scalar(step, random.OneOf({kI32, kI64, kF32}));
  args.lr = test.Scalar(random.OneOf({1e-3, 0.03}));
  args.grad_factor = test.Scalar(random.OneOf({1.0, 0.21}));
  args.skip = test.Scalar(test.Gives(0.9) ? 0 : 1, kI32);
  args.beta1 = random.OneOf({0.9, 0.8, 0.0});
  args.beta2 = random.OneOf({0.999, 0.95});
  args.eps = random.OneOf({1e-8, 1e-2});
  args.weight_decay = random.OneOf({0.0, 0.01, 2.0});
  args.seed = random.Between(0, 9);
  args.first_index = random.OneOf({0, 3}) * (int8_moments ? kBlock : 1);
  return args;
}

void ExerciseAdamw(OpTester& test, Dtype dtype, const Shape& shape) {
  test.Check(kAdamw(DrawAdamw(test, dtype, shape, /*int8_moments=*/false)));
}

void ExerciseInt8Adamw(OpTester& test, Dtype dtype, const Shape& shape) {
  test.Check(kAdamw(DrawAdamw(test, dtype, shape, /*int8_moments=*/true)));
}

TEST_OPERATOR(SumSquares, ExerciseSumSquares, 65536);
TEST_OPERATOR(ClipFactor, ExerciseClip, 2048);
TEST_OPERATOR(Adamw, ExerciseAdamw, 16384);
TEST_OPERATOR(Int8Adamw, ExerciseInt8Adamw, 4096);

// Equal terms round the same way, so a serial fp32 sum of them drifts.
TEST_P(SumSquares, SumsALargeTensorWithoutDrift) {
  OpTester test = MakeTester();
  SumSquaresArgs args = kSumSquares.Defaults();
  args.x = test.Input(kF32, {(1 << 22) + 3}, {0.3});
  args.out = test.Output(kF32, {});
  test.Check(kSumSquares(args));
}

TEST_P(SumSquares, PassesOnWhatIsNotFinite) {
  for (const double special : {kNan, -kInfinity}) {
    OpTester test = MakeTester();
    const SumSquaresArgs args = DrawSumSquares(test, kF16, {10001});
    test.Write(Slice(args.x, 0, 10000, 1), {special});
    test.AllowNan();
    test.Check(kSumSquares(args));
  }
}

TEST_P(SumSquares, RefusesBadArguments) {
  OpTester test = MakeTester();
  const SumSquaresArgs args = DrawSumSquares(test, kBF16, {4, 16});
  EXPECT_UNSUPPORTED(test, kSumSquares, args, x, Slice(args.x, 1, 0, 8));
  EXPECT_INVALID(test, kSumSquares, args, out, WithDtype(args.out, kBF16));
  EXPECT_INVALID(test, kSumSquares, args, out, kAbsent);
}

TEST_P(SumSquares, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  OpTester test = MakeTester({.batch_rows = 524296});
  ExerciseSumSquares(test, kBF16, {kTailRows, 4096});
}

TEST_P(ClipFactor, SkipsAStepWhoseNormIsNotFinite) {
  for (const double special : {kNan, kInfinity}) {
    OpTester test = MakeTester();
    const ClipArgs args = DrawClip(test, {3});
    test.Write(args.sum_squares, {1, special, 2});
    test.AllowNan();
    test.Check(kClip(args));
    test.ExpectValues(args.skip, {1});
  }
}

TEST_P(ClipFactor, RefusesBadArguments) {
  OpTester test = MakeTester();
  const ClipArgs args = DrawClip(test, {4});
  EXPECT_INVALID(test, kClip, args, max_norm, -1);
  EXPECT_INVALID(test, kClip, args, sum_squares, WithDtype(args.sum_squares, kBF16));
  EXPECT_INVALID(test, kClip, args, factor, args.norm);
}

// Weights of 1 with gradients of 1 and no history, all in bf16.
AdamwArgs Bf16State(OpTester& test, int64_t count) {
  AdamwArgs args = kAdamw.Defaults();
  args.param = test.Input(kBF16, {count}, {1});
  args.grad = test.Input(kBF16, {count}, {1});
  args.exp_avg = test.Input(kBF16, {count}, {0});
  args.exp_avg_sq = test.Input(kBF16, {count}, {0});
  return args;
}

TEST_P(Adamw, LosesNoneOfALargeNumberOfSmallUpdates) {
  OpTester test = MakeTester();
  AdamwArgs args = Bf16State(test, 4096);
  args.lr.value = 1e-5;
  args.weight_decay = 0;
  for (int step = 1; step <= 1000; ++step) {
    args.step.value = step;
    test.Check(kAdamw(args));
  }
  EXPECT_NEAR(Sum(test.After(args.param)) / 4096, 0.99, 0.0005);
}

TEST_P(Adamw, KeysItsNoiseBySeedStepAndIndex) {
  OpTester test = MakeTester();
  // The state of the last 1,001 elements of a parameter of 2,000.
  const auto update = [&](uint64_t seed, double step, int64_t first_index) {
    AdamwArgs args = Bf16State(test, 2000 - first_index);
    args.seed = seed;
    args.step.value = step;
    args.first_index = first_index;
    test.Check(kAdamw(args));
    const auto tail = [&](const Tensor& view) { return Slice(view, 0, 999 - first_index, 1001); };
    return test.Bits({tail(args.exp_avg), tail(args.exp_avg_sq), tail(args.param)});
  };
  const std::vector<Bytes> whole = update(0, 1, 0);
  EXPECT_TRUE(update(0, 1, 999) == whole);
  EXPECT_FALSE(update(1, 1, 0)[0] == whole[0]);
  EXPECT_FALSE(update(0, 2, 0)[0] == whole[0]);
}

TEST_P(Adamw, WritesNothingOnASkippedStep) {
  OpTester test = MakeTester();
  AdamwArgs args = Bf16State(test, 100);
  test.Write(args.grad, {kNan});
  args.skip = test.Scalar(1, kI32);
  test.Check(kAdamw(args));
  test.ExpectValues(args.param, {1});
}

TEST_P(Adamw, FollowsOnlyTheElementsOfParamThatWereWritten) {
  for (const Dtype dtype : {kBF16, kF16}) {
    OpTester test = MakeTester();
    AdamwArgs args = Bf16State(test, 99);
    args.master = test.Input(kF32, {99}, {1 + 0x1p-14});
    args.param = test.Input(dtype, {99}, {1, 5, 1});
    args.lr.value = 0;
    args.follow_param = 1;
    test.Check(kAdamw(args));
    test.ExpectValues(args.master, {1 + 0x1p-14, 5, 1 + 0x1p-14});
  }
}

TEST_P(Adamw, RefusesBadArguments) {
  OpTester test = MakeTester();
  const AdamwArgs args = Bf16State(test, 16);
  EXPECT_INVALID(test, kAdamw, args, param, WithDtype(args.param, kF16));
  EXPECT_INVALID(test, kAdamw, args, master, test.Normal(kBF16, {16}));
  EXPECT_INVALID(test, kAdamw, args, exp_avg, WithDtype(args.exp_avg, kF16));
  EXPECT_INVALID(test, kAdamw, args, exp_avg_sq, test.Normal(kF32, {16}));
  EXPECT_INVALID(test, kAdamw, args, exp_avg_sq, args.exp_avg);
  EXPECT_INVALID(test, kAdamw, args, beta1, 1);
  EXPECT_INVALID(test, kAdamw, args, beta2, -0.1);
  EXPECT_INVALID(test, kAdamw, args, eps, -1);
  EXPECT_INVALID(test, kAdamw, args, step, stepfuse_scalar{});
  EXPECT_UNSUPPORTED(test, kAdamw, args, grad, WithStride(args.grad, 0, 0));
}

TEST_P(Adamw, ReachesTheEndOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  OpTester test = MakeTester({.batch_rows = 524296});
  AdamwArgs args = Bf16State(test, kTailRows * 4096);
  for (Tensor* view : {&args.param, &args.grad, &args.exp_avg, &args.exp_avg_sq}) {
    *view = DenseView(view->data, kBF16, {kTailRows, 4096});
  }
  test.Check(kAdamw(args));
}

// The same with 8-bit moments. A gradient repeats `grad`.
AdamwArgs Int8State(OpTester& test, const Shape& shape, const Values& grad = {1}) {
  const Shape blocks = WithWidth(shape, (shape.back() + kBlock - 1) / kBlock);
  AdamwArgs args = kAdamw.Defaults();
  args.param = test.Input(kBF16, shape, {1});
  args.grad = test.Input(kBF16, shape, grad);
  args.exp_avg = test.Input(kI8, shape, {0});
  args.exp_avg_sq = test.Input(kI8, shape, {0});
  args.exp_avg_scale = test.Input(kF32, blocks, {0});
  args.exp_avg_sq_scale = test.Input(kF32, blocks, {0});
  return args;
}

// v decays by a hundredth of a code's step at a time, while the block's largest v keeps growing.
TEST_P(Int8Adamw, FollowsALargeNumberOfSmallChangesWithoutBias) {
  constexpr int64_t kCount = 32 * kBlock;
  constexpr int kSteps = 1000;
  OpTester test = MakeTester();
  AdamwArgs args = Int8State(test, {kCount});
  args.beta1 = 0.999;
  test.Check(kAdamw(args));
  Values grad(kBlock, 0);
  grad[0] = 0.125;
  test.Write(args.grad, grad);
  for (int step = 2; step <= kSteps + 1; ++step) {
    args.step.value = step;
    test.Check(kAdamw(args));
  }
  const auto [m, v] = ReadMoments(test, args);
  const double want = 0.001 * std::pow(0.999, kSteps);
  Values m_errors, v_errors;
  for (int64_t i = 0; i < kCount; ++i) {
    if (i % kBlock == 0) continue;
    m_errors.push_back(m[i] / want - 1);
    v_errors.push_back(v[i] / want - 1);
  }
  const auto count = static_cast<double>(v_errors.size());
  EXPECT_NEAR(Sum(m_errors) / count, 0, 0.1);
  EXPECT_NEAR(Sum(v_errors) / count, 0, 0.02);
  // About 11 steps of 9% are taken, each at a random time. A moving grid would give over 1.
  const double squares =
      std::inner_product(v_errors.begin(), v_errors.end(), v_errors.begin(), 0.0);
  EXPECT_LT(std::sqrt(squares / count), 0.35);
}

// Under a steady gradient, exact Adam moves every weight by lr at each step.
TEST_P(Int8Adamw, KeepsTheUpdateOfSmallGradientsBesideLargeOnes) {
  constexpr int kSteps = 10;
  OpTester test = MakeTester();
  AdamwArgs args = Int8State(test, {kBlock}, {100, 1, 0.01, 1e-9});
  args.param = test.Input(kF32, {kBlock}, {0});
  args.beta2 = 0.95;
  args.eps = 1e-20;
  args.weight_decay = 0;
  for (int step = 1; step <= kSteps; ++step) {
    args.step.value = step;
    test.Check(kAdamw(args));
  }
  const Values weights = test.After(args.param);
  for (int64_t i = 0; i < kBlock; ++i) {
    const double share = -weights[i] / (kSteps * args.lr.value);
    // The last gradient is below the range of v's codes, which damps its update.
    const bool in_range = i % 4 != 3;
    EXPECT_NEAR(share, in_range ? 1 : 0.1, in_range ? 0.15 : 0.05) << i;
  }
}

TEST_P(Int8Adamw, TakesGradientsOfAnySize) {
  for (const double grad : {0.0, 1e-30, 1e-20, 1e-15, 1e19}) {
    OpTester test = MakeTester();
    AdamwArgs args = Int8State(test, {kBlock + 5}, {grad, 0, -grad / 3});
    for (int step = 1; step <= 3; ++step) {
      args.step.value = step;
      test.Check(kAdamw(args));
    }
  }
}

TEST_P(Int8Adamw, PassesOnWhatIsNotFinite) {
  for (const double special : {kNan, kInfinity, -kInfinity}) {
    OpTester test = MakeTester();
    const AdamwArgs args = Int8State(test, {2 * kBlock + 5});
    for (const int64_t i : {int64_t{77}, 2 * kBlock + 4})
      test.Write(Slice(args.grad, 0, i, 1), {special});
    test.AllowNan();
    test.Check(kAdamw(args));
    test.Write(args.grad, {1});
    test.Check(kAdamw(args));
    const Values weights = test.After(args.param);
    for (int64_t i = 0; i < std::ssize(weights); ++i)
      EXPECT_EQ(std::isnan(weights[i]), i / kBlock != 1) << i;
  }
}

TEST_P(Int8Adamw, GivesShardsTheUpdateOfTheWhole) {
  constexpr int64_t kCount = 40 * kBlock + 37;
  OpTester test = MakeTester();
  const Values grad = test.random().Normal(kCount, 0, 1);
  const auto state_after = [&](std::initializer_list<int64_t> ends) {
    const AdamwArgs whole = Int8State(test, {kCount}, grad);
    for (int step = 1; step <= 3; ++step) {
      int64_t first = 0;
      for (const int64_t end : ends) {
        AdamwArgs args = whole;
        for (Tensor* view : {&args.param, &args.grad, &args.exp_avg, &args.exp_avg_sq})
          *view = Slice(*view, 0, first, end - first);
        for (Tensor* view : {&args.exp_avg_scale, &args.exp_avg_sq_scale})
          *view = Slice(*view, 0, first / kBlock, (end - first + kBlock - 1) / kBlock);
        args.step.value = step;
        args.first_index = std::exchange(first, end);
        test.Check(kAdamw(args));
      }
    }
    return test.Bits({whole.param, whole.exp_avg, whole.exp_avg_sq, whole.exp_avg_scale,
                      whole.exp_avg_sq_scale});
  };
  EXPECT_TRUE(state_after({kCount}) == state_after({kBlock, 35 * kBlock, kCount}));
}

TEST_P(Int8Adamw, RefusesBadArguments) {
  OpTester test = MakeTester();
  const AdamwArgs args = Int8State(test, {kBlock + 1});
  EXPECT_INVALID(test, kAdamw, args, first_index, kBlock / 2);
  EXPECT_INVALID(test, kAdamw, args, exp_avg_scale, kAbsent);
  EXPECT_INVALID(test, kAdamw, args, exp_avg_sq_scale, kAbsent);
  EXPECT_INVALID(test, kAdamw, args, exp_avg_scale, Slice(args.exp_avg_scale, 0, 0, 1));
  EXPECT_INVALID(test, kAdamw, args, exp_avg_sq_scale, args.exp_avg_scale);
  EXPECT_INVALID(test, kAdamw, Bf16State(test, kBlock + 1), exp_avg_scale, args.exp_avg_scale);
}

TEST_P(Int8Adamw, ReachesTheEndOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  OpTester test = MakeTester({.batch_rows = 524296});
  test.Check(kAdamw(Int8State(test, {kTailRows, 4096})));
}

}  // namespace
}  // namespace stepfuse::test
