#include "ops/loss/linear_head_reference.h"
#include "ops/loss/linear_loss_suite.h"
#include "ops/loss/loss_reference.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_token_log_probs_forward_args;
using BackwardArgs = stepfuse_token_log_probs_backward_args;

void VerifyForward(OpTester& test, const ForwardArgs& args);
void VerifyBackward(OpTester& test, const BackwardArgs& args);

#define SHARED_FIELDS                                                                              \
  INPUT(x), INPUT(weight), INPUT(target), INPUT(bias), OPTION(temperature, 1), OPTION(softcap, 0), \
      OPTION(ignore_index, -100), OPTION(max_kept_tokens, -1)

const auto kForward =
    OPERATOR(token_log_probs_forward, VerifyForward, SHARED_FIELDS, OUTPUT(log_prob),
             OUTPUT(entropy), OUTPUT(prediction), OUTPUT(invalid_count));

const auto kBackward =
    OPERATOR(token_log_probs_backward, VerifyBackward, SHARED_FIELDS, INPUT(dlog_prob),
             INPUT(dentropy), OUTPUT(dx), OUTPUT(dweight), OUTPUT(dbias), OPTION(accumulate, 0));

struct Reference {
  LossReference nll;  // the cross-entropy of z
  Refs log_prob;
  Refs entropy;
  Refs dlogits;
};

// Fills in a valid token's entropy, and adds its gradient to that of z.
void AddEntropy(Reference& result, size_t token, int64_t vocab, double dentropy) {
  const Ref lse = result.nll.lse[token];
  const Ref* const z = &result.nll.z[token * vocab];
  const auto probability = [&](int64_t j) { return std::exp(z[j].value - lse.value); };
  Ref& entropy = result.entropy[token];
  for (int64_t j = 0; j < vocab; ++j) {
    if (probability(j) != 0) entropy += probability(j) * (lse - z[j]);
  }
  for (int64_t j = 0; j < vocab && dentropy != 0; ++j) {
    if (probability(j) == 0) continue;
    result.dlogits[token * vocab + j] += dentropy * probability(j) * (lse - z[j] - entropy);
  }
}

// With `rounded`, the logits are rounded. For a forward pass, the upstream gradients are absent.
Reference ReferenceOf(const OpTester& test, const BackwardArgs& args, const HeadReference& head,
                      bool rounded) {
  const int64_t vocab = args.weight.shape[0];
  const size_t tokens = Count(args.target);
  const Values bias = test.BeforeOr(args.bias, vocab, 0);
  Refs z = head.Logits(rounded);
  for (size_t i = 0; i < z.size(); ++i) {
    z[i] += bias[i % vocab];
    z[i] = (args.softcap > 0 ? Softcapped(z[i], args.softcap) : z[i]) / args.temperature;
  }
  const LossOptions options{.target = args.target,
                            .ignore_index = args.ignore_index,
                            .reduction = STEPFUSE_REDUCTION_NONE,
                            .dloss = {IsGiven(args.dlog_prob) ? -1.0 : 0.0, kAbsent}};
  Reference result;
  result.nll = CrossEntropyReference(test, options, {.dtoken_loss = args.dlog_prob}, z, vocab,
                                     args.max_kept_tokens);
  result.log_prob = result.entropy = Refs(tokens);
  result.dlogits = result.nll.dlogits;

  const Values dentropy = test.BeforeOr(args.dentropy, tokens, 0);
  for (size_t token = 0; token < tokens; ++token) {
    result.log_prob[token] = -1.0 * result.nll.token_loss[token];
    if (std::isnan(result.log_prob[token].value)) {
      result.entropy[token] = kNan;
    } else if (!result.nll.is_ignored[token]) {
      AddEntropy(result, token, vocab, dentropy[token]);
    }
  }
  for (size_t i = 0; i < z.size(); ++i) {
    const double tanh = args.softcap > 0 ? z[i].value * args.temperature / args.softcap : 0;
    result.dlogits[i] = result.dlogits[i] * (Ref(1) - tanh * tanh) / args.temperature;
  }
  return result;
}

void VerifyForward(OpTester& test, const ForwardArgs& args) {
  const BackwardArgs inputs = kBackward.From(kForward(args));
  const HeadReference head(test, args.x, args.weight);
  const Reference want = ReferenceOf(test, inputs, head, false);
  if (args.x.dtype == kF32) {
    test.ExpectClose(args.log_prob, want.log_prob);
    test.ExpectClose(args.entropy, want.entropy);
  } else {
    const Reference rounded = ReferenceOf(test, inputs, head, true);
    const int64_t one_row = want.log_prob.size();
    test.ExpectCloseInNorm(args.log_prob, want.log_prob, rounded.log_prob, one_row);
    test.ExpectCloseInNorm(args.entropy, want.entropy, rounded.entropy, one_row);
  }
  ExpectLossOutputs(test, {.prediction = args.prediction, .invalid_count = args.invalid_count},
                    want.nll, nullptr, Ulp(args.x.dtype, 1) / 2 + kRelativeError);
}

void VerifyBackward(OpTester& test, const BackwardArgs& args) {
  const int64_t vocab = args.weight.shape[0];
  const HeadReference head(test, args.x, args.weight);
  const auto gradients = [&](bool rounded) {
    const Reference reference = ReferenceOf(test, args, head, rounded);
    HeadGradients result =
        head.Gradients(test, reference.dlogits, args.dweight, args.accumulate, rounded);
    const Refs earlier_dbias = test.StartOfSum(args.dbias, vocab, args.accumulate);
    for (int64_t j = 0; j < vocab; ++j) result.dlogit_sums[j] += earlier_dbias[j];
    // An invalid token corrupts its own row of dx; how far it spreads into these is left open.
    if (reference.nll.invalid_count > 0) {
      result.dweight.assign(result.dweight.size(), kUnspecified);
      result.dlogit_sums.assign(vocab, kUnspecified);
    }
    return result;
  };
  const HeadGradients want = gradients(false);
  const HeadGradients rounded = args.x.dtype == kF32 ? HeadGradients{} : gradients(true);
  test.ExpectClose(args.dx, want.dx, rounded.dx);
  test.ExpectClose(args.dweight, want.dweight, rounded.dweight);
  test.ExpectClose(args.dbias, want.dlogit_sums, rounded.dlogit_sums);
}

constexpr double kPeaked = 2;

BackwardArgs DrawBackward(OpTester& test, Dtype dtype, const Shape& shape, int64_t vocab,
                          double logit_deviation) {
  Random& random = test.random();
  const auto [x, weight] = DrawModel(test, dtype, shape, vocab, logit_deviation);
  BackwardArgs args = kBackward.Defaults();
  args.x = x;
  args.weight = weight;
  args.ignore_index = random.OneOf({-100, -100, -1, 2});
  args.target = DrawTargets(test, Leading(shape), vocab, args.ignore_index);
  args.temperature = random.OneOf({1.0, 0.7, 2.0});
  args.softcap = random.OneOf({0, 0, 0, 5, 30});
  if (random.Chance()) args.max_kept_tokens = DrawKeptBound(test, args.target, args.ignore_index);

  const auto upstream = [&] {
    return test.Normal(random.FloatDtype(), Leading(shape), 0.5, 1, Layout::kSpaced);
  };
  if (test.Gives(0.5)) args.dentropy = upstream();
  if (test.Gives() || !IsGiven(args.dentropy)) args.dlog_prob = upstream();
  args.accumulate = random.Chance();
  if (test.Gives()) args.dx = test.OutputLike(x);
  if (test.Gives()) args.dweight = test.ParameterGradient(dtype, ShapeOf(weight), args.accumulate);
  if (test.Gives(0.5)) {
    args.bias = test.Normal(random.ParameterDtype(dtype), {vocab}, 0, logit_deviation / 3);
    if (test.Gives()) args.dbias = test.ParameterGradient(dtype, {vocab}, args.accumulate);
  }
  return args;
}

// The forward call on the same inputs.
ForwardArgs DrawForward(OpTester& test, const BackwardArgs& backward) {
  const auto by_token = [&](Dtype dtype) {
    return test.Output(dtype, ShapeOf(backward.target), Layout::kSpaced);
  };
  ForwardArgs args = kForward.From(kBackward(backward));
  args.log_prob = by_token(kF32);
  if (test.Gives()) args.entropy = by_token(kF32);
  if (test.Gives(0.5)) args.prediction = by_token(test.random().IndexDtype());
  if (test.Gives(0.5)) args.invalid_count = test.Input(kI32, {}, {0});
  return args;
}

// Returns the forward call, whose outputs are still there to be read.
ForwardArgs CheckBothPasses(OpTester& test, const BackwardArgs& backward) {
  const ForwardArgs forward = DrawForward(test, backward);
  test.Check(kForward(forward));
  test.Check(kBackward(backward));
  return forward;
}

constexpr LinearLossSuite<BackwardArgs> kSuite{
    DrawBackward, [](OpTester& test, const BackwardArgs& args) { CheckBothPasses(test, args); },
    kPeaked, 1};

void ExerciseLogProbs(OpTester& test, Dtype dtype, const Shape& shape) {
  kSuite.Exercise(test, dtype, shape);
}

TEST_OPERATOR(TokenLogProbs, ExerciseLogProbs, 256);

// The smallest shapes that reach every plan, for the sanitizers.
TEST_P(TokenLogProbs, TakesEachPlan) {
  kSuite.SweepWorkspace(device(), {640, 8}, 16, kBF16);
  kSuite.SweepWorkspace(device(), {10, 16}, 300, kBF16);
}

TEST_P(TokenLogProbs, TakesAnyWorkspaceWithALargeBatch) {
  for (const Dtype dtype : kFloatDtypes) kSuite.SweepWorkspace(device(), {3, 500, 16}, 24, dtype);
}

TEST_P(TokenLogProbs, TakesAnyWorkspaceWithALargeVocabulary) {
  for (const Dtype dtype : kFloatDtypes) kSuite.SweepWorkspace(device(), {20, 16}, 3001, dtype);
}

// GPT-2's rows are unaligned. On a GPU, Qwen3's take a cluster and the last are too wide for one.
TEST_P(TokenLogProbs, TakesLargeVocabularies) {
  for (const auto& [vocab, share] : {std::pair(50257, 1.0), {151936, 0.0}, {151936, 1.0}}) {
    OpTester test = MakeTester({.seed = share == 0, .workspace_share = share});
    CheckBothPasses(test, DrawBackward(test, kBF16, {5, 8}, vocab, kPeaked));
  }
  OpTester test = MakeTester({.workspace_share = 1});
  BackwardArgs args = DrawBackward(test, kF32, {1, 4}, 1048584, kPeaked);
  args.dx = kAbsent;  // whose sums would be too long for fp32
  CheckBothPasses(test, args);
}

TEST_P(TokenLogProbs, GivesAnySetOfResultsAndGradients) {
  OpTester test = MakeTester({.workspace_share = 0});
  const BackwardArgs args = DrawBackward(test, kBF16, {20, 32}, 200, kPeaked);
  CheckEachSubset(test, kForward(DrawForward(test, args)), {"entropy", "prediction"});
  CheckEachSubset(test, kBackward(args), {"dx", "dweight", "dbias"});
  for (const auto unused : {&BackwardArgs::dlog_prob, &BackwardArgs::dentropy}) {
    BackwardArgs partial = args;
    partial.*unused = kAbsent;
    test.Check(kBackward(partial));
  }
}

// Every token's logits are `logits`, by way of the bias.
BackwardArgs WithBiasAsLogits(OpTester& test, const Values& logits, const Values& targets) {
  const int64_t tokens = targets.size(), vocab = logits.size();
  BackwardArgs args = kBackward.Defaults();
  args.x = test.Input(kF32, {tokens, 8}, {0});
  args.weight = test.Normal(kF32, {vocab, 8});
  args.bias = test.Input(kF32, {vocab}, logits);
  args.target = test.Input(kI64, {tokens}, targets);
  args.dlog_prob = args.dentropy = test.Input(kF32, {tokens}, {1});
  args.dx = test.OutputLike(args.x);
  args.dbias = test.OutputLike(args.bias);
  return args;
}

TEST_P(TokenLogProbs, CapsBeforeItAppliesTheTemperature) {
  OpTester test = MakeTester();
  BackwardArgs args = WithBiasAsLogits(test, {0, 1000}, {0, 1});
  args.softcap = std::log(3) / 2;
  args.temperature = 0.5;
  const ForwardArgs forward = CheckBothPasses(test, args);
  test.ExpectValues(forward.log_prob, {std::log(0.25), std::log(0.75)}, 1e-6);
  test.ExpectValues(forward.entropy, {std::log(4) - 0.75 * std::log(3)}, 1e-6);
}

// With the least workspace, whole pieces of a row are ruled out.
TEST_P(TokenLogProbs, HasAFiniteEntropyWhereClassesAreRuledOut) {
  for (const double share : {0.0, 1.0}) {
    for (const double ruled_out : {-kInfinity, -3e38, -1e9}) {
      OpTester test = MakeTester({.workspace_share = share});
      Values logits(1000, ruled_out);
      logits[300] = logits[301] = logits[600] = logits[700] = 2;
      const ForwardArgs forward = CheckBothPasses(test, WithBiasAsLogits(test, logits, {600, 301}));
      test.ExpectValues(forward.log_prob, {-std::log(4)}, 1e-6);
      test.ExpectValues(forward.entropy, {std::log(4)}, 1e-6);
      test.ExpectValues(forward.prediction, {300});
    }
  }
}

TEST_P(TokenLogProbs, GivesATargetThatIsRuledOutNoProbability) {
  OpTester test = MakeTester();
  const BackwardArgs args = WithBiasAsLogits(test, {0, -kInfinity, 0}, {1});
  test.ExpectValues(CheckBothPasses(test, args).log_prob, {-kInfinity});
  test.ExpectValues(args.dbias, {-0.5, 1, -0.5}, 1e-6);
}

// A logsumexp in fp32 would have lost the logarithm of the sum here.
TEST_P(TokenLogProbs, IsExactBesideHugeLogits) {
  for (const double share : {0.0, 1.0}) {
    OpTester test = MakeTester({.workspace_share = share});
    Values logits(200, 0), dbias(200, 0);
    logits[3] = logits[150] = 30;
    dbias[3] = 5e5;
    dbias[150] = -5e5;
    BackwardArgs args = WithBiasAsLogits(test, logits, {3});
    args.temperature = 1e-6;
    const ForwardArgs forward = CheckBothPasses(test, args);
    test.ExpectValues(forward.log_prob, {-std::log(2)}, 1e-6);
    test.ExpectValues(forward.entropy, {std::log(2)}, 1e-6);
    test.ExpectValues(args.dbias, dbias, 1);
  }
}

TEST_P(TokenLogProbs, IsNanWhereTheLogitsGiveNoDistribution) {
  for (const double share : {0.0, 1.0}) {
    for (const auto& [one, rest] :
         {std::pair(kNan, 0.0), {kNan, -kInfinity}, {kInfinity, 0.0}, {-kInfinity, -kInfinity}}) {
      OpTester test = MakeTester({.workspace_share = share});
      test.AllowNan();
      Values logits(200, rest);
      logits[100] = one;
      const BackwardArgs backward = WithBiasAsLogits(test, logits, {0, -100});
      const ForwardArgs forward = DrawForward(test, backward);
      ASSERT_EQ(test.Try(kForward(forward)), STEPFUSE_OK) << stepfuse_last_error();
      test.ExpectValues(forward.log_prob, {kNan, 0});
      test.ExpectValues(forward.entropy, {kNan, 0});
      test.ExpectValues(forward.prediction, {-1});
      ASSERT_EQ(test.Try(kBackward(backward)), STEPFUSE_OK) << stepfuse_last_error();
      test.ExpectValues(backward.dbias, {kNan});
      test.ExpectValues(Slice(backward.dx, 0, 0, 1), {kNan});
      test.ExpectValues(Slice(backward.dx, 0, 1, 1), {0});
    }
  }
}

TEST_P(TokenLogProbs, IsZeroWhenEveryTokenIsIgnored) {
  for (const int64_t max_kept_tokens : {-1, 0, 2}) {
    OpTester test = MakeTester();
    BackwardArgs args = WithBiasAsLogits(test, {1, 2, 3}, {-100, -100, -100});
    args.max_kept_tokens = max_kept_tokens;
    const ForwardArgs forward = CheckBothPasses(test, args);
    for (const Tensor& view : {forward.log_prob, forward.entropy, args.dx, args.dbias}) {
      test.ExpectValues(view, {0});
    }
  }
}

TEST_P(TokenLogProbs, CountsTargetsOutsideTheVocabularyOrBeyondTheBound) {
  for (const auto& [max_kept_tokens, last] : {std::pair(-1, 2.0), {4, -1.0}}) {
    OpTester test = MakeTester();
    test.AllowNan();
    BackwardArgs args = WithBiasAsLogits(test, {1, 2, 3}, {3, 1, -1, -100, 0x1p32 + 1, 0});
    args.max_kept_tokens = max_kept_tokens;
    const ForwardArgs forward = CheckBothPasses(test, args);
    test.ExpectValues(forward.invalid_count, {max_kept_tokens < 0 ? 3.0 : 4.0});
    test.ExpectValues(forward.prediction, {-1, 2, -1, -1, -1, last});
  }
}

TEST_P(TokenLogProbs, NeedsAFractionOfTheLogitsAsWorkspace) {
  BackwardArgs args = kBackward.Defaults();
  args.x = args.dx = DenseView(nullptr, kBF16, {32768, 4096});
  args.weight = DenseView(nullptr, kBF16, {151936, 4096});
  args.target = DenseView(nullptr, kI64, {32768});
  args.dlog_prob = DenseView(nullptr, kF32, {32768});
  stepfuse_workspace_size size{};
  ASSERT_EQ(kBackward.workspace(device().abi_backend(), &args, &size), STEPFUSE_OK);
  const size_t logit_bytes = size_t{32768} * 151936 * 2;
  EXPECT_LT(size.preferred_bytes, logit_bytes / 10);
  EXPECT_LT(size.least_bytes, logit_bytes / 100);
}

TEST_P(TokenLogProbs, RefusesBadArguments) {
  OpTester test = MakeTester();
  BackwardArgs backward = WithBiasAsLogits(test, {1, 2, 3}, {0, 1});
  const ForwardArgs forward = DrawForward(test, backward);
  for (const double value : {0.0, -1.0, 1e-40, kInfinity, kNan}) {
    EXPECT_INVALID(test, kForward, forward, temperature, value);
    EXPECT_INVALID(test, kBackward, backward, temperature, value);
  }
  EXPECT_INVALID(test, kForward, forward, softcap, -1);
  EXPECT_INVALID(test, kForward, forward, max_kept_tokens, -2);
  EXPECT_INVALID(test, kForward, forward, log_prob, kAbsent);
  EXPECT_INVALID(test, kForward, forward, entropy, forward.log_prob);
  EXPECT_UNSUPPORTED(test, kForward, forward, x, FirstRowRepeated(forward.x));
  EXPECT_INVALID(test, kBackward, backward, bias, kAbsent);
  backward.dentropy = kAbsent;
  EXPECT_INVALID(test, kBackward, backward, dlog_prob, kAbsent);
}

}  // namespace
}  // namespace stepfuse::test
