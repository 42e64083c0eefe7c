#include "support/suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_embedding_forward_args;
using BackwardArgs = stepfuse_embedding_backward_args;

bool IsRowOf(const Tensor& table, double id) { return id >= 0 && id < table.shape[0]; }

void VerifyForward(Rig& rig, const ForwardArgs& args) {
  const int64_t width = Width(args.weight);
  const Values weight = rig.Before(args.weight);
  Values y;
  double invalid_count = rig.BeforeOr(args.invalid_count, 1, 0)[0];
  for (const double id : rig.Before(args.ids)) {
    const bool is_valid = IsRowOf(args.weight, id);
    invalid_count += !is_valid;
    for (int64_t j = 0; j < width; ++j) {
      y.push_back(is_valid ? Round(args.y.dtype, weight[id * width + j]) : kNan);
    }
  }
  rig.ExpectValues(args.y, y);
  rig.ExpectValues(args.invalid_count, {invalid_count});
}

void VerifyBackward(Rig& rig, const BackwardArgs& args) {
  if (!IsGiven(args.dweight)) return;
  const int64_t width = Width(args.dweight);
  const Values ids = rig.Before(args.ids);
  const Values dy = rig.Before(args.dy);
  Refs dweight = rig.StartOfSum(args.dweight, Count(args.dweight), args.accumulate);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (!IsRowOf(args.dweight, ids[i]) || ids[i] == args.padding_index) continue;
    for (int64_t j = 0; j < width; ++j) dweight[ids[i] * width + j] += dy[i * width + j];
  }
  rig.ExpectClose(args.dweight, dweight);
}

const auto kForward = OPERATOR(embedding_forward, VerifyForward, INPUT(ids), INPUT(weight),
                               OUTPUT(y), OUTPUT(invalid_count));

const auto kBackward = OPERATOR(embedding_backward, VerifyBackward, INPUT(dy), INPUT(ids),
                                OUTPUT(dweight), OPTION(padding_index, -1), OPTION(accumulate, 0));

ForwardArgs DrawForward(Rig& rig, Dtype dtype, const Shape& shape, int64_t vocab) {
  Random& random = rig.random();
  ForwardArgs args = kForward.Defaults();
  const Values ids = random.Integers(Count(Leading(shape)), 0, vocab - 1);
  args.ids = rig.Input(random.IndexDtype(), Leading(shape), ids, Layout::kSpaced);
  args.weight = rig.Bell(random.ParameterDtype(dtype), {vocab, shape.back()});
  args.y = rig.Output(dtype, shape);
  if (rig.Gives()) args.invalid_count = rig.Input(kI32, {}, {5});
  return args;
}

BackwardArgs DrawBackward(Rig& rig, const ForwardArgs& forward) {
  BackwardArgs args = kBackward.Defaults();
  args.dy = rig.Upstream(forward.y);
  args.ids = forward.ids;
  args.accumulate = rig.random().Chance();
  args.padding_index = rig.random().OneOf({-1, -1, 0, 1});
  if (rig.Gives(0.95)) {
    args.dweight = rig.ParameterGradient(args.dy.dtype, ShapeOf(forward.weight), args.accumulate);
  }
  return args;
}

void CheckBothDirections(Rig& rig, const ForwardArgs& forward) {
  rig.Check(kForward(forward));
  rig.Check(kBackward(DrawBackward(rig, forward)));
}

void ExerciseEmbedding(Rig& rig, Dtype dtype, const Shape& shape) {
  CheckBothDirections(rig, DrawForward(rig, dtype, shape, rig.random().OneOf({2, 5, 33, 100})));
}

TEST_OPERATOR(Embedding, ExerciseEmbedding, 4096);

TEST_P(Embedding, CountsIdsOutsideTheVocabulary) {
  for (const int64_t width : {7, 64}) {
    Rig rig = MakeRig();
    ForwardArgs args = DrawForward(rig, kBF16, {5, width}, 8);
    args.ids = rig.Input(kI64, {5}, {8, 1, -1, 0x1p32 + 1, 7});
    args.invalid_count = rig.Input(kI32, {}, {0});
    rig.AllowNan();
    CheckBothDirections(rig, args);
    rig.ExpectValues(args.invalid_count, {3});
  }
}

TEST_P(Embedding, AddsOnlyToTheRowsThatIdsName) {
  Rig rig = MakeRig();
  BackwardArgs args = kBackward.Defaults();
  args.dy = rig.Bell(kF32, {2, 64});
  args.ids = rig.Input(kI32, {2}, {0, 0});
  // Adding even 0 to a -0 would change its bits.
  args.dweight = rig.Input(kF32, {4, 64}, {-0.0});
  args.accumulate = 1;
  rig.Check(kBackward(args));
  const Tensor other_rows = Slice(args.dweight, 0, 1, 3);
  EXPECT_TRUE(rig.Bits(other_rows) == rig.Bits(other_rows, Moment::kBefore));
}

TEST_P(Embedding, TakesALargeVocabulary) {
  for (uint64_t seed = 0; seed < 3; ++seed) {
    Rig rig = MakeRig({.seed = seed, .workspace_share = seed / 2.0});
    CheckBothDirections(rig, DrawForward(rig, kFloatDtypes[seed], {3, 3000, 8}, 151936));
  }
}

TEST_P(Embedding, RepeatsALargeSumForOneIdBitForBit) {
  Rig rig = MakeRig({.execution = Execution::kRepeated, .repeats = 50});
  BackwardArgs args = kBackward.Defaults();
  args.dy = rig.Bell(kBF16, {4096, 256});
  args.ids = rig.Input(kI64, {4096}, {3});
  args.dweight = rig.Output(kF32, {8, 256});
  rig.Check(kBackward(args));
}

TEST_P(Embedding, RefusesBadArguments) {
  Rig rig = MakeRig();
  const ForwardArgs args = DrawForward(rig, kBF16, {4, 16}, 8);
  EXPECT_INVALID(rig, kForward, args, ids, WithDtype(args.ids, kF32));
  EXPECT_INVALID(rig, kForward, args, weight, WithDtype(args.weight, kF16));
  EXPECT_INVALID(rig, kForward, args, weight, rig.Bell(kBF16, {16}));
  EXPECT_INVALID(rig, kForward, args, y, kAbsent);
  EXPECT_INVALID(rig, kForward, args, invalid_count, rig.Input(kI64, {}, {0}));
}

TEST_P(Embedding, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  Rig rig = MakeRig({.batch_rows = 524296});
  const ForwardArgs forward = DrawForward(rig, kBF16, {kTailRows, 4096}, 5);
  rig.Check(kForward(forward));
  BackwardArgs backward = DrawBackward(rig, forward);
  backward.padding_index = 0;  // the id of every earlier row
  rig.Check(kBackward(backward));
}

}  // namespace
}  // namespace stepfuse::test
