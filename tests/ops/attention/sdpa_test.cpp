// The tiled kernels, and what holds for every call.
#include "ops/attention/sdpa_reference.h"
#include "support/suite.h"

namespace stepfuse::test::sdpa {
namespace {

void CheckBothDirections(OpTester& test, const Case& given) {
  const ForwardArgs forward = Forward(test, given);
  test.Check(kForward(forward));
  test.Check(kBackward(Backward(test, given, forward)));
}

// A long sequence gets short documents or a short window, so that the reference stays quick.
void ExerciseSdpa(OpTester& test, Dtype dtype, const Shape& shape) {
  Random& random = test.random();
  const int64_t batch = shape.size() > 2 ? shape[0] : 1;
  const int64_t seq = Count(Leading(shape)) / std::max<int64_t>(batch, 1);
  const bool is_long = seq > 100;
  Case given{.dtype = dtype, .batch = batch, .seq = seq, .head_dim = shape.back()};
  given.kv_heads = is_long ? 1 : random.Between(1, 2);
  given.heads = given.kv_heads * (is_long ? 1 : random.Between(1, 3));
  given.causal = random.Chance(0.7);
  given.is_head_major = random.Chance(0.3);
  if (given.causal && random.Chance(0.4)) given.window = random.Magnitude(40);
  if (batch == 1 && seq > 0 && (random.Chance(0.4) || (is_long && given.window == 0))) {
    for (int64_t left = seq; left > 0; left -= given.documents.back()) {
      given.documents.push_back(std::min(left, random.Magnitude(40) - 1));
    }
  }
  if (given.window == 0 && given.documents.empty() && random.Chance(0.4)) {
    given.kv_seq = random.Magnitude(70);
  }
  given.shares_buffer = given.kv_seq == seq && seq > 0 && random.Chance(0.3);
  CheckBothDirections(test, given);
}

TEST_OPERATOR(Sdpa, ExerciseSdpa, 256);

TEST_P(Sdpa, MatchesAWorkedExample) {
  OpTester test = MakeTester();
  ForwardArgs args = Forward(
      test, {.dtype = kF32, .seq = 3, .heads = 1, .kv_heads = 1, .head_dim = 1, .window = 2});
  args.scale = std::log(3);
  test.Write(args.q, {1, 1, 0});
  test.Write(args.k, {0, 1, 5});
  test.Write(args.v, {4, 8, 2});
  test.Check(kForward(args));
  test.ExpectValues(args.y, {4, 7, 5}, 1e-5);
  test.ExpectValues(args.lse, {0, std::log(4), std::log(2)}, 1e-6);
}

TEST_P(Sdpa, TakesEachMaskAcrossTiles) {
  uint64_t seed = 0;
  for (Case given : {Case{.seq = 290},
                     {.batch = 2, .seq = 131, .causal = false},
                     {.seq = 290, .window = 1},
                     {.seq = 290, .window = 129},
                     {.seq = 70, .kv_seq = 270},
                     {.seq = 270, .kv_seq = 70},
                     {.seq = 1, .kv_seq = 300, .causal = false},
                     {.seq = 300, .documents = {1, 0, 150, 1, 1, 147, 0}},
                     {.seq = 300, .causal = false, .documents = {0, 31, 1, 268}},
                     {.seq = 300, .window = 40, .documents = {200, 1, 30, 69}},
                     {.seq = 140, .documents = std::vector<int64_t>(140, 1)}}) {
    for (const Dtype dtype : {kF32, kBF16}) {
      OpTester test = MakeTester({.seed = ++seed});
      given.dtype = dtype;
      given.head_dim = 16;
      CheckBothDirections(test, given);
    }
  }
}

TEST_P(Sdpa, TakesEachSizeOfHead) {
  uint64_t seed = 0;
  for (const int64_t head_dim : {1, 7, 72, 128, 129, 256, 264, 512}) {
    for (const Dtype dtype : kFloatDtypes) {
      OpTester test = MakeTester({.seed = ++seed});
      CheckBothDirections(
          test, {.dtype = dtype, .seq = 70, .heads = 2, .kv_heads = 1, .head_dim = head_dim});
    }
  }
}

TEST_P(Sdpa, GivesZeroWhereThereIsNoKeyOrNoQuery) {
  OpTester test = MakeTester();
  CheckBothDirections(test, {.seq = 3, .kv_seq = 0});
  CheckBothDirections(test, {.seq = 0, .kv_seq = 3});
}

// Only the rising maximum keeps these from overflowing. Integers leave the scores exact.
TEST_P(Sdpa, TakesScoresFarApart) {
  OpTester test = MakeTester();
  ForwardArgs args = Forward(test, {.dtype = kF32, .seq = 300, .head_dim = 4});
  args.scale = 16;
  for (const Tensor& view : {args.q, args.k}) {
    test.Write(view, test.random().Integers(Count(view), -9, 9));
  }
  test.Check(kForward(args));
}

// Every other query's scores share an offset, at which an fp32 lse loses some or all of its
// logarithm. Multiples of the last place leave the scores exact.
TEST_P(Sdpa, FindsGradientsAtScoresFarFromZero) {
  for (const auto& [offset, last_place] : {std::pair{0x1p13, 1.0}, {-0x1p21, 1}, {0x1p27, 16}}) {
    for (const Dtype dtype : kFloatDtypes) {
      OpTester test = MakeTester();
      const Case given{.dtype = dtype, .seq = 150, .heads = 3, .kv_heads = 1, .head_dim = 4};
      ForwardArgs args = Forward(test, given);
      args.scale = last_place;
      Values q = test.random().Integers(Count(args.q), -1, 1);
      Values k = test.random().Integers(Count(args.k), -1, 1);
      for (size_t i = 0; i < q.size(); i += 8) q[i] = offset / last_place / 256;
      for (size_t i = 4; i < q.size(); i += 8) q[i] = 0;
      for (size_t i = 0; i < k.size(); i += 4) k[i] = 256;
      test.Write(args.q, q);
      test.Write(args.k, k);
      test.Check(kForward(args));
      BackwardArgs backward = Backward(test, given, args);
      // Such a q makes dk overflow fp16.
      if (dtype == kF16) backward.dk = kAbsent;
      test.Check(kBackward(backward));
    }
  }
}

// One key takes all the weight, if every pass rounds its score alike.
TEST_P(Sdpa, FindsGradientsAtHugeScoresThatAreRounded) {
  for (const Dtype dtype : {kF32, kBF16}) {
    OpTester test = MakeTester();
    const Case given{.dtype = dtype, .seq = 300, .heads = 1, .kv_heads = 1, .window = 70};
    ForwardArgs args = Forward(test, given);
    args.scale = 1e7 / 3;
    test.Check(kForward(args));
    test.Check(kBackward(Backward(test, given, args)));
  }
}

TEST_P(Sdpa, ShowsANanInAnyInput) {
  for (const auto field : {&ForwardArgs::q, &ForwardArgs::k, &ForwardArgs::v}) {
    OpTester test = MakeTester();
    const ForwardArgs args = Forward(test, {.seq = 200, .heads = 1, .kv_heads = 1});
    test.Write(Slice(Slice(args.*field, 1, field == &ForwardArgs::q ? 199 : 0, 1), 3, 0, 1),
               {kNan});
    ASSERT_EQ(test.Try(kForward(args)), STEPFUSE_OK);
    EXPECT_TRUE(std::isnan(test.After(Slice(args.y, 1, 199, 1))[0]));
  }
}

// As in a cache that is not yet full.
TEST_P(Sdpa, IgnoresKeysAfterTheLastCausalQuery) {
  OpTester test = MakeTester();
  const ForwardArgs args = Forward(test, {.seq = 70, .kv_seq = 200});
  for (const Tensor& view : {args.k, args.v}) {
    const Tensor unseen = Slice(view, 1, 70, 130);
    test.Write(unseen, Values(Count(unseen), kNan));
  }
  test.Check(kForward(args));
}

TEST_P(Sdpa, MakesAnySubsetOfGradients) {
  OpTester test = MakeTester();
  const Case given{.seq = 40};
  const ForwardArgs forward = Forward(test, given);
  test.Check(kForward(forward));
  CheckEachSubset(test, kBackward(Backward(test, given, forward)), {"dq", "dk", "dv"});
}

TEST_P(Sdpa, NeedsAWorkspaceInProportionToTheLength) {
  BackwardArgs args = kBackward.Defaults();
  constexpr int64_t kSeq = 1 << 20;
  args.q = args.k = args.v = args.y = args.dy = args.dq =
      DenseView(nullptr, kBF16, {1, kSeq, 2, 64});
  args.lse = DenseView(nullptr, kF32, {1, 2, kSeq});
  args.tiled = 1;
  stepfuse_workspace_size size{};
  ASSERT_EQ(stepfuse_sdpa_backward_workspace(device().abi_backend(), &args, &size), STEPFUSE_OK);
  EXPECT_LE(size.preferred_bytes, 17 * kSeq);
}

TEST_P(Sdpa, RefusesBadArguments) {
  OpTester test = MakeTester();
  const ForwardArgs args = Forward(test, {.seq = 6, .documents = {2, 4}});
  const auto heads = [&](const Shape& shape) { return test.Normal(kBF16, shape); };
  EXPECT_INVALID(test, kForward, args, q, heads({6, 4, 64}));
  EXPECT_INVALID(test, kForward, args, k, heads({1, 6, 3, 64}));
  EXPECT_INVALID(test, kForward, args, k, heads({1, 6, 0, 64}));
  EXPECT_INVALID(test, kForward, args, v, heads({1, 6, 2, 32}));
  EXPECT_UNSUPPORTED(test, kForward, args, q, heads({1, 6, 4, 520}));
  EXPECT_UNSUPPORTED(test, kForward, args, v, Transposed(heads({1, 6, 64, 2})));
  EXPECT_INVALID(test, kForward, args, offsets, Slice(args.offsets, 0, 0, 1));
  EXPECT_INVALID(test, kForward, args, lse, kAbsent);
  EXPECT_INVALID(test, kForward, args, scale, kNan);
  EXPECT_INVALID(test, kForward, args, longest, -1);
  EXPECT_INVALID(test, kForward, Forward(test, {.seq = 6}), longest, 6);
  EXPECT_INVALID(test, kForward, args, window, -1);
  EXPECT_INVALID(test, kForward, Forward(test, {.seq = 6, .causal = false}), window, 2);
  EXPECT_INVALID(test, kForward, Forward(test, {.seq = 6, .kv_seq = 7}), window, 2);
  EXPECT_INVALID(test, kForward, Forward(test, {.batch = 2, .seq = 6}), offsets, args.offsets);
}

}  // namespace
}  // namespace stepfuse::test::sdpa
