#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_embedding_forward_args;
using BackwardArgs = stepfuse_embedding_backward_args;

bool IsRowOf(const Tensor& table, double id) { return id >= 0 && id < table.shape[0]; }

void VerifyForward(OpTester& test, const ForwardArgs& args) {
  const int64_t width = Width(args.weight);
  const Values weight = test.Before(args.weight);
  Values y;
  double invalid_count = test.BeforeOr(args.invalid_count, 1, 0)[0];
  for (const double id : test.Before(args.ids)) {
    const bool is_valid = IsRowOf(args.weight, id);
    invalid_count += !is_valid;
    for (int64_t j = 0; j < width; ++j) {
      y.push_back(is_valid ? Round(args.y.dtype, weight[id * width + j]) : kNan);
    }
  }
  test.ExpectValues(args.y, y);
  test.ExpectValues(args.invalid_count, {invalid_count});
}

void VerifyBackward(OpTester& test, const BackwardArgs& args) {
  if (!IsGiven(args.dweight)) return;
  const int64_t width = Width(args.dweight);
  const Values ids = test.Before(args.ids);
  const Values dy = test.Before(args.dy);
  Refs dweight = test.StartOfSum(args.dweight, Count(args.dweight), args.accumulate);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (!IsRowOf(args.dweight, ids[i]) || ids[i] == args.padding_index) continue;
    for (int64_t j = 0; j < width; ++j) dweight[ids[i] * width + j] += dy[i * width + j];
  }
  test.ExpectClose(args.dweight, dweight);
}

const auto kForward = OPERATOR(embedding_forward, VerifyForward, INPUT(ids), INPUT(weight),
                               OUTPUT(y), OUTPUT(invalid_count));

const auto kBackward = OPERATOR(embedding_backward, VerifyBackward, INPUT(dy), INPUT(ids),
                                OUTPUT(dweight), OPTION(padding_index, -1), OPTION(accumulate, 0));

ForwardArgs DrawForward(OpTester& test, Dtype dtype, const Shape& shape, int64_t vocab) {
  Random& random = test.random();
  ForwardArgs args = kForward.Defaults();
  const Values ids = random.Integers(Count(Leading(shape)), 0, vocab - 1);
  args.ids = test.Input(random.IndexDtype(), Leading(shape), ids, Layout::kSpaced);
  args.weight = test.Normal(random.ParameterDtype(dtype), {vocab, shape.back()});
  args.y = test.Output(dtype, shape);
  if (test.Gives()) args.invalid_count = test.Input(kI32, {}, {5});
  return args;
}

BackwardArgs DrawBackward(OpTester& test, const ForwardArgs& forward) {
  BackwardArgs args = kBackward.Defaults();
  args.dy = test.Upstream(forward.y);
  args.ids = forward.ids;
  args.accumulate = test.random().Chance();
  args.padding_index = test.random().OneOf({-1, -1, 0, 1});
  if (test.Gives(0.95)) {
    args.dweight = test.ParameterGradient(args.dy.dtype, ShapeOf(forward.weight), args.accumulate);
  }
  return args;
}

void CheckBothDirections(OpTester& test, const ForwardArgs& forward) {
  test.Check(kForward(forward));
  test.Check(kBackward(DrawBackward(test, forward)));
}

void ExerciseEmbedding(OpTester& test, Dtype dtype, const Shape& shape) {
  CheckBothDirections(test, DrawForward(test, dtype, shape, test.random().OneOf({2, 5, 33, 100})));
}

TEST_OPERATOR(Embedding, ExerciseEmbedding, 4096);

TEST_P(Embedding, CountsIdsOutsideTheVocabulary) {
  for (const int64_t width : {7, 64}) {
    OpTester test = MakeTester();
    ForwardArgs args = DrawForward(test, kBF16, {5, width}, 8);
    args.ids = test.Input(kI64, {5}, {8, 1, -1, 0x1p32 + 1, 7});
    args.invalid_count = test.Input(kI32, {}, {0});
    test.AllowNan();
    CheckBothDirections(test, args);
    test.ExpectValues(args.invalid_count, {3});
  }
}

TEST_P(Embedding, AddsOnlyToTheRowsThatIdsName) {
  OpTester test = MakeTester();
  BackwardArgs args = kBackward.Defaults();
  args.dy = test.Normal(kF32, {2, 64});
  args.ids = test.Input(kI32, {2}, {0, 0});
  // Adding even 0 to a -0 would change its bits.
  args.dweight = test.Input(kF32, {4, 64}, {-0.0});
  args.accumulate = 1;
  test.Check(kBackward(args));
  const Tensor other_rows = Slice(args.dweight, 0, 1, 3);
  EXPECT_TRUE(test.Bits(other_rows) == test.Bits(other_rows, Moment::kBefore));
}

TEST_P(Embedding, TakesALargeVocabulary) {
  for (uint64_t seed = 0; seed < 3; ++seed) {
    OpTester test = MakeTester({.seed = seed, .workspace_share = seed / 2.0});
    CheckBothDirections(test, DrawForward(test, kFloatDtypes[seed], {3, 3000, 8}, 151936));
  }
}

TEST_P(Embedding, RepeatsALargeSumForOneIdBitForBit) {
  OpTester test = MakeTester({.execution = Execution::kRepeated, .repeats = 50});
  BackwardArgs args = kBackward.Defaults();
  args.dy = test.Normal(kBF16, {4096, 256});
  args.ids = test.Input(kI64, {4096}, {3});
  args.dweight = test.Output(kF32, {8, 256});
  test.Check(kBackward(args));
}

TEST_P(Embedding, RefusesBadArguments) {
  OpTester test = MakeTester();
  const ForwardArgs args = DrawForward(test, kBF16, {4, 16}, 8);
  EXPECT_INVALID(test, kForward, args, ids, WithDtype(args.ids, kF32));
  EXPECT_INVALID(test, kForward, args, weight, WithDtype(args.weight, kF16));
  EXPECT_INVALID(test, kForward, args, weight, test.Normal(kBF16, {16}));
  EXPECT_INVALID(test, kForward, args, y, kAbsent);
  EXPECT_INVALID(test, kForward, args, invalid_count, test.Input(kI64, {}, {0}));
}

TEST_P(Embedding, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  OpTester test = MakeTester({.batch_rows = 524296});
  const ForwardArgs forward = DrawForward(test, kBF16, {kTailRows, 4096}, 5);
  test.Check(kForward(forward));
  BackwardArgs backward = DrawBackward(test, forward);
  backward.padding_index = 0;  // the id of every earlier row
  test.Check(kBackward(backward));
}

}  // namespace
}  // namespace stepfuse::test
