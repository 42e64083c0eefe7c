// The LoRA layers, on a float weight and on an INT8 one.
#include "ops/lora/lora_reference.h"
#include "ops/quantize/int8_suite.h"

namespace stepfuse::test {
namespace {

using ForwardArgs = stepfuse_lora_linear_forward_args;
using BackwardArgs = stepfuse_lora_linear_backward_args;
using Int8ForwardArgs = stepfuse_int8_lora_linear_forward_args;
using Int8BackwardArgs = stepfuse_int8_lora_linear_backward_args;

template <class Args>
void Verify(OpTester& test, const Args& args) {
  for (const Expected& want : LoraResults(test, args))
    test.ExpectClose(want.output, want.elements, /*ulps=*/0);
}

#define LORA_OPTIONS \
  OPTION(scaling, 1), OPTION(second_start, 0), OPTION(third_start, 0), OPTION(unadapted, 0)
#define LORA_FORWARD                                                                          \
  INPUT(a), INPUT(b), INPUT(bias), INPUT(addend), OUTPUT(y), OUTPUT(projected), LORA_OPTIONS, \
      INPUT(projection)
#define LORA_BACKWARD                                                                    \
  INPUT(a), INPUT(b), INPUT(projected), INPUT(dsum), OUTPUT(dx), OUTPUT(da), OUTPUT(db), \
      OPTION(accumulate, 0), LORA_OPTIONS, OUTPUT(dprojected)

const auto kForward = OPERATOR(lora_linear_forward, Verify, INPUT(x), INPUT(weight), LORA_FORWARD);
const auto kBackward =
    OPERATOR(lora_linear_backward, Verify, INPUT(dy), INPUT(x), INPUT(weight), LORA_BACKWARD);
const auto kInt8Forward = OPERATOR(int8_lora_linear_forward, Verify, INPUT(q), INPUT(scale),
                                   INPUT(weight_q), INPUT(weight_scale), LORA_FORWARD);
const auto kInt8Backward =
    OPERATOR(int8_lora_linear_backward, Verify, INPUT(q), INPUT(scale), INPUT(x_q), INPUT(x_scale),
             INPUT(weight_transposed), INPUT(weight_scale), LORA_BACKWARD);

struct Layer {
  int64_t rows;
  int64_t inputs;
  int64_t outputs;
  int64_t rank;
  Stacking stacking{};
  Dtype dtype = kBF16;
};

template <class Forward, class Backward>
struct PassesOf {
  Forward forward;
  Backward backward;
};

using Passes = PassesOf<ForwardArgs, BackwardArgs>;
using Int8Passes = PassesOf<Int8ForwardArgs, Int8BackwardArgs>;

// The update is as large as the weight's product, so that neither can hide the other.
Passes DrawPasses(OpTester& test, const Layer& layer) {
  Random& random = test.random();
  const auto& [rows, inputs, outputs, rank, stacking, dtype] = layer;
  int64_t ranks = 0, adapted = 0;
  for (const auto [begin, end] : stacking.AdaptedLayers(outputs)) {
    ranks += rank;
    adapted += end - begin;
  }
  ForwardArgs forward = kForward.Defaults();
  forward.scaling = random.OneOf({1.0, 2.0, 0.3, -1.7});
  forward.second_start = stacking.second_start;
  forward.third_start = stacking.third_start;
  forward.unadapted = stacking.unadapted;
  forward.x = test.Normal(dtype, {rows, inputs});
  forward.weight = test.Normal(dtype, {outputs, inputs}, 0, 1 / std::sqrt(inputs));
  forward.a = test.Normal(random.FloatDtype(), {ranks, inputs}, 0, 1 / std::sqrt(inputs));
  forward.b =
      test.Normal(random.FloatDtype(), {adapted, rank}, 0, 1 / std::sqrt(rank) / forward.scaling);
  if (test.Gives(0.5)) forward.bias = test.Normal(dtype, {outputs});
  if (test.Gives(0.5)) forward.addend = test.Normal(dtype, {rows, outputs});
  forward.y = IsGiven(forward.addend) ? test.OutputOver({forward.addend})
                                      : test.Output(dtype, {rows, outputs});
  forward.projected = test.Output(dtype, {rows, ranks});

  BackwardArgs backward = kBackward.From(kForward(forward));
  backward.x = backward.projected = kAbsent;
  backward.dy = test.Normal(dtype, {rows, outputs});
  backward.accumulate = random.Chance();
  const auto gradient_of = [&](const Tensor& adapter) {
    return backward.accumulate
               ? test.Normal(adapter.dtype, ShapeOf(adapter), 0, std::sqrt(rows + 1))
               : test.OutputLike(adapter);
  };
  if (test.Gives()) {
    if (test.Gives(0.5)) backward.dsum = test.Normal(dtype, {rows, inputs});
    backward.dx =
        IsGiven(backward.dsum) ? test.OutputOver({backward.dsum}) : test.OutputLike(forward.x);
  }
  if (test.Gives()) {
    backward.x = forward.x;
    backward.da = gradient_of(forward.a);
  }
  if (test.Gives()) {
    backward.projected = test.Normal(dtype, {rows, ranks});
    backward.db = gradient_of(forward.b);
  }
  return {forward, backward};
}

stepfuse_int8_quantize_args Quantize(OpTester& test, const Tensor& x, Wanted wanted = kOnlyRows) {
  const auto args = QuantizeArgsFor(test, x, wanted);
  EXPECT_EQ(test.Try(kInt8Quantize(args)), STEPFUSE_OK) << stepfuse_last_error();
  return args;
}

// The same calls, with their large operands quantised.
Int8Passes Quantized(OpTester& test, const Passes& passes) {
  const auto x = Quantize(test, passes.forward.x);
  const auto dy = Quantize(test, passes.backward.dy);
  const auto weight = Quantize(test, passes.forward.weight, {.balance = false});
  Int8ForwardArgs forward = kInt8Forward.From(kForward(passes.forward));
  forward.q = x.q;
  forward.scale = x.scale;
  forward.weight_q = weight.q;
  forward.weight_scale = weight.scale;
  forward.projected = test.Output(kBF16, ShapeOf(forward.projected));
  if (IsGiven(forward.bias))
    forward.bias = test.Normal(test.random().FloatDtype(), ShapeOf(forward.bias));

  Int8BackwardArgs backward = kInt8Backward.From(kBackward(passes.backward));
  backward.q = dy.q;
  backward.scale = dy.scale;
  if (IsGiven(backward.dx)) {
    backward.weight_transposed = weight.q_transposed;
    backward.weight_scale = weight.scale_transposed;
  }
  if (IsGiven(backward.da)) {
    backward.x_q = x.q;
    backward.x_scale = x.scale;
  }
  if (IsGiven(backward.db)) backward.projected = test.Normal(kBF16, ShapeOf(forward.projected));
  if (IsGiven(backward.dprojected)) backward.dprojected = test.OutputLike(forward.projected);
  return {forward, backward};
}

// Each call is undone, since the next may write to the same tensors.
void CheckEach(OpTester& test, std::initializer_list<Call> calls) {
  for (const Call& call : calls) {
    test.Check(call);
    test.Rewind();
  }
}

void CheckPasses(OpTester& test, const Passes& passes) {
  CheckEach(test, {kForward(passes.forward), kBackward(passes.backward)});
}

void CheckPasses(OpTester& test, const Int8Passes& passes) {
  CheckEach(test, {kInt8Forward(passes.forward), kInt8Backward(passes.backward)});
}

void CheckAllFour(OpTester& test, const Passes& passes) {
  CheckPasses(test, passes);
  CheckPasses(test, Quantized(test, passes));
}

// At least one of its layers has an adapter.
Layer DrawLayer(Random& random, Dtype dtype, int64_t rows, int64_t inputs) {
  const Stacking stacking =
      random.OneOf<Stacking>({{}, {2, 0, random.Between(0, 2)}, {1, 3, random.Between(0, 6)}});
  return {rows, inputs, random.OneOf({5, 24, 32}), random.OneOf({1, 4, 17}), stacking, dtype};
}

void ExerciseFloat(OpTester& test, Dtype dtype, const Shape& shape) {
  const Layer layer = DrawLayer(test.random(), dtype, Count(Leading(shape)), shape.back());
  CheckPasses(test, DrawPasses(test, layer));
}

void ExerciseInt8(OpTester& test, Dtype dtype, const Shape& shape) {
  // The shared tests want a shorter `a` refused, which only the padded width can show.
  const int64_t inputs = shape == TypicalShape() ? kRun + 1 : shape.back();
  const Layer layer = DrawLayer(test.random(), dtype, ContractRows(test, shape), inputs);
  CheckPasses(test, Quantized(test, DrawPasses(test, layer)));
}

TEST_OPERATOR(LoraLinear, ExerciseFloat, 512);
TEST_INT8_OPERATOR(Int8LoraLinear, ExerciseInt8, 64);
// For what holds of both kinds of weight.
DECLARE_FIXTURE(EitherLoraLinear, true);

// Rows that start on 16 bytes, as the GPU's own kernels need, with y in addend's place at times.
Conditions Aligned(uint64_t seed, Execution execution = Execution::kDirect) {
  return {.seed = seed,
          .sharing = true,
          .placement = seed % 2 == 0 ? Placement::kPacked : Placement::kPadded,
          .execution = execution,
          .repeats = 1};
}

TEST_P(EitherLoraLinear, TakesEachSetOfAdaptedLayers) {
  uint64_t seed = 0;
  for (const Stacking starts : {Stacking{}, {256}, {261}, {8, 264}, {77, 531}}) {
    const int64_t masks = int64_t{1} << starts.AdaptedLayers(0).size();
    for (int64_t unadapted = 0; unadapted < masks; ++unadapted) {
      OpTester test = MakeTester(Aligned(++seed));
      const Stacking stacking{starts.second_start, starts.third_start, unadapted};
      CheckAllFour(test, DrawPasses(test, {9, 32, seed % 4 == 0 ? 533 : 544, 8, stacking}));
    }
  }
}

// The GPU takes ranks 16 at a time, and up to 48 in one pass over x.
TEST_P(EitherLoraLinear, TakesEachRank) {
  uint64_t seed = 0;
  for (const int64_t rank : {1, 8, 16, 17, 32, 48, 49, 64, 104}) {
    for (const Stacking stacking : {Stacking{}, {20, 43}}) {
      OpTester test = MakeTester(Aligned(++seed));
      CheckAllFour(test, DrawPasses(test, {21, 96, 64, rank, stacking}));
    }
  }
}

TEST_P(EitherLoraLinear, LeavesTheProjectionToACallerWithDropout) {
  uint64_t seed = 0;
  for (const Dtype dtype : kFloatDtypes) {
    for (const Stacking stacking : {Stacking{}, {20, 43, 2}}) {
      OpTester test = MakeTester(Aligned(++seed));
      Passes passes = DrawPasses(test, {21, 96, 64, 8, stacking, dtype});
      const Shape shape = ShapeOf(passes.forward.projected);
      passes.forward.projection = test.Normal(test.random().FloatDtype(), shape);
      passes.backward.dprojected = test.Output(dtype, shape);
      CheckAllFour(test, passes);
    }
  }
}

TEST_P(EitherLoraLinear, TakesAdaptersOfEachDtype) {
  for (const Dtype dtype : kFloatDtypes) {
    for (const Dtype adapter_dtype : kFloatDtypes) {
      OpTester test = MakeTester(Aligned(3 * dtype + adapter_dtype));
      auto [forward, backward] = DrawPasses(test, {7, 32, 64, 8, {27}, dtype});
      forward.a = backward.a = test.Input(adapter_dtype, {16, 32}, test.After(forward.a));
      forward.b = backward.b = test.Input(adapter_dtype, {64, 8}, test.After(forward.b));
      backward.da = test.Normal(adapter_dtype, {16, 32});
      backward.db = test.Normal(adapter_dtype, {64, 8});
      CheckAllFour(test, {forward, backward});
    }
  }
}

TEST_P(EitherLoraLinear, AddsABiasAndAnAddendInPlace) {
  // A float layer's bias is one more rank of the update.
  for (const int64_t rank : {15, 16}) {
    OpTester test = MakeTester(Aligned(rank));
    Passes passes = DrawPasses(test, {9, 32, 64, rank});
    passes.forward.y = passes.forward.addend;
    passes.backward.dx = passes.backward.dsum;
    const Int8Passes int8 = Quantized(test, passes);
    for (const Call& call : {kForward(passes.forward), kInt8Forward(int8.forward)})
      CheckEachSubset(test, call, {"bias", "addend"});
    CheckEach(test, {kBackward(passes.backward), kInt8Backward(int8.backward)});
  }
}

TEST_P(EitherLoraLinear, MakesEachGradientFromOnlyWhatItNeeds) {
  for (int wanted = 0; wanted < 16; ++wanted) {
    OpTester test = MakeTester(Aligned(wanted));
    Passes passes = DrawPasses(test, {9, 32, 64, 8, {27}});
    BackwardArgs& backward = passes.backward;
    backward.da = test.Normal(backward.a.dtype, ShapeOf(backward.a));
    backward.db = test.Normal(backward.b.dtype, ShapeOf(backward.b));
    if ((wanted & 1) == 0) backward.dx = backward.dsum = kAbsent;
    if ((wanted & 2) == 0) backward.da = backward.x = kAbsent;
    if ((wanted & 4) == 0) backward.db = backward.projected = kAbsent;
    backward.accumulate = wanted >> 3;
    CheckEach(test, {kBackward(backward), kInt8Backward(Quantized(test, passes).backward)});
  }
}

TEST_P(EitherLoraLinear, TakesEmptySizes) {
  uint64_t seed = 0;
  for (const Layer& layer : {Layer{0, 32, 64, 8, {27}},
                             {3, 0, 64, 8, {27}},
                             {3, 32, 0, 8},
                             {3, 32, 64, 0, {27}},
                             {3, 0, 64, 0},
                             {3, 32, 0, 0},
                             {0, 0, 0, 0}}) {
    for (int repeat = 0; repeat < 4; ++repeat) {
      OpTester test = MakeTester({.seed = ++seed, .all_tensors = repeat < 2});
      CheckAllFour(test, DrawPasses(test, layer));
    }
  }
}

TEST_P(EitherLoraLinear, RepeatsItsBitsOverSeveralTilesAndRuns) {
  uint64_t seed = 0;
  for (const Execution execution : {Execution::kRepeated, Execution::kGraph, Execution::kStalled}) {
    OpTester test = MakeTester(Aligned(++seed, execution));
    CheckAllFour(test, DrawPasses(test, {261, 288, 288, 17, {100}}));
  }
}

// Beyond 2,048 terms: along x's rows, along dy's, and down the columns of both.
TEST_P(EitherLoraLinear, SplitsLongSumsIntoParts) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all sizes";
  uint64_t seed = 0;
  for (const Layer& layer : {Layer{70, 2040, 32, 16},
                             {70, 2312, 32, 16},
                             {70, 4360, 32, 17, {13}},
                             {70, 32, 4360, 8, {100, 2900}},
                             {70, 32, 2312, 104},
                             {2047, 72, 40, 8},
                             {2049, 72, 40, 48},
                             {3100, 72, 296, 17, {9, 261, 2}}}) {
    OpTester test = MakeTester(Aligned(++seed, Execution::kRepeated));
    CheckAllFour(test, DrawPasses(test, layer));
  }
}

enum class Adds : uint8_t { kNothing, kAddend, kBiasAndAddendInPlace };

// Only the pass that makes the wider result. The other has long sums, which are slow to check.
void CheckWidePass(OpTester& test, const Layer& layer, Adds adds, bool quantizes = false) {
  Passes passes = DrawPasses(test, layer);
  auto& [forward, backward] = passes;
  backward.da = backward.db = kAbsent;
  if (adds == Adds::kBiasAndAddendInPlace) {
    forward.y = forward.addend;
    backward.dx = backward.dsum;
  } else {
    forward.bias = kAbsent;
  }
  if (adds == Adds::kNothing) forward.addend = backward.dsum = kAbsent;
  const bool is_forward = layer.outputs > layer.inputs;
  if (!quantizes) return test.Check(is_forward ? kForward(forward) : kBackward(backward));
  const Int8Passes int8 = Quantized(test, passes);
  test.Check(is_forward ? kInt8Forward(int8.forward) : kInt8Backward(int8.backward));
}

// Hopper's fused kernel takes a BF16 result that nearly fills a multiple of 66 tiles of 256 by 256.
// The update's depths here are 16, 48 and 144, and with the bias, 32.
class FusedLoraLinear : public OperatorTest {
 protected:
  void SetUp() override {
    OperatorTest::SetUp();
    if (!IsSkipped() && !OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all sizes";
  }

  void Check(const Layer& layer, Adds adds, Execution execution = Execution::kDirect) {
    Conditions conditions = Aligned(++seed_, execution);
    conditions.sharing = false;
    OpTester test = MakeTester(conditions);
    CheckWidePass(test, layer, adds);
  }

 private:
  uint64_t seed_ = 0;
};

INSTANTIATE_ON(, FusedLoraLinear, Backends(false));

TEST_P(FusedLoraLinear, MakesY) {
  Check({2040, 72, 2016, 48, {1001, 1500}}, Adds::kNothing);
  Check({2040, 600, 2016, 16}, Adds::kBiasAndAddendInPlace);
}

TEST_P(FusedLoraLinear, MakesDx) {
  Check({2040, 2016, 72, 48, {21, 50}}, Adds::kAddend);
  Check({2040, 2016, 600, 16}, Adds::kNothing);
}

TEST_P(FusedLoraLinear, MakesSeveralTilesOfYInACluster) {
  Check({2810, 72, 2784, 16, {1001, 1500}}, Adds::kAddend);
}

TEST_P(FusedLoraLinear, MakesSeveralTilesOfDxInACluster) {
  Check({2810, 2784, 72, 16, {21, 50}}, Adds::kBiasAndAddendInPlace);
}

TEST_P(FusedLoraLinear, RepeatsTheBitsOfLargeResults) {
  Check({2810, 600, 2784, 8}, Adds::kNothing, Execution::kGraph);
  Check({2810, 2784, 72, 48, {21, 50}}, Adds::kNothing, Execution::kStalled);
  Check({2810, 2784, 600, 1}, Adds::kAddend, Execution::kRepeated);
}

// In turn: F16, a width that is no multiple of 32, rows of x off 16 bytes, and no update.
TEST_P(FusedLoraLinear, LeavesOtherLargeResultsToTwoProducts) {
  Check({2040, 72, 2016, 16, {}, kF16}, Adds::kAddend);
  Check({2040, 2024, 72, 16}, Adds::kBiasAndAddendInPlace);
  Check({2040, 71, 2016, 16}, Adds::kNothing);
  Check({2040, 72, 2016, 16, {.unadapted = 1}}, Adds::kAddend);
}

TEST_P(Int8LoraLinear, MakesSeveralTilesInACluster) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all sizes";
  OpTester forward = MakeTester({.seed = 1});
  CheckWidePass(forward, {2100, 72, 2080, 16, {1001, 1500}}, Adds::kBiasAndAddendInPlace, true);
  OpTester backward = MakeTester({.seed = 2});
  CheckWidePass(backward, {2100, 2080, 72, 48, {21, 50}}, Adds::kNothing, true);
}

// Puts a NaN and each infinity into each float input in turn. Every result that the formulas make
// not finite must be so. A NaN may also spread to the other layers of its row.
template <class Args>
void CheckSpecialValues(OpTester& test, const OperatorOf<Args>& op, const Args& args) {
  const Call call = op(args);
  for (const Field& field : call.GivenFields()) {
    Tensor element = call.TensorOf(field);
    if (field.kind != Field::Kind::kInput || !IsFloat(element.dtype)) continue;
    for (int dim = 0; dim < element.rank; ++dim)
      element = Slice(element, dim, test.random().Between(0, element.shape[dim] - 1), 1);
    const Values ordinary = test.After(element);
    for (const double special : {kNan, kInfinity, -kInfinity}) {
      test.Write(element, {special});
      ASSERT_EQ(test.Try(call), STEPFUSE_OK) << stepfuse_last_error();
      int64_t shown = 0, hidden = 0;
      for (const Expected& want : LoraResults(test, args)) {
        const Values got = test.After(want.output);
        for (size_t i = 0; i < got.size(); ++i) {
          if (!std::isfinite(want.elements[i].value)) ++(std::isfinite(got[i]) ? hidden : shown);
        }
      }
      if (shown == 0 || hidden > 0)
        test.Fail(std::to_string(special) + " in " + field.name + " is hidden");
      test.Rewind();
    }
    test.Write(element, ordinary);
  }
}

TEST_P(EitherLoraLinear, ShowsANanOrInfinityInAnyInput) {
  for (const Layer& layer : {Layer{9, 32, 64, 8, {27}}, {3, 21, 13, 3, {2, 7, 2}, kF32}}) {
    OpTester test = MakeTester();
    const Passes passes = DrawPasses(test, layer);
    const Int8Passes int8 = Quantized(test, passes);
    CheckSpecialValues(test, kForward, passes.forward);
    CheckSpecialValues(test, kBackward, passes.backward);
    CheckSpecialValues(test, kInt8Forward, int8.forward);
    CheckSpecialValues(test, kInt8Backward, int8.backward);
  }
}

// `args` has 64 outputs in two layers, which have adapters of rank 8.
template <class Args>
void ExpectBadAdaptersRefused(OpTester& test, const OperatorOf<Args>& op, const Args& args) {
  EXPECT_REFUSAL(test, op, args, a, kAbsent, INVALID_ARGUMENT, MISSING, a);
  EXPECT_REFUSAL(test, op, args, b, kAbsent, INVALID_ARGUMENT, MISSING, b);
  EXPECT_REFUSAL(test, op, args, a, Slice(args.a, 0, 0, 8), INVALID_ARGUMENT, SHAPE, a);
  EXPECT_REFUSAL(test, op, args, b, test.Normal(kF32, {300, 8}), INVALID_ARGUMENT, SHAPE, b);
  EXPECT_REFUSAL(test, op, args, b, test.Output(kBF16, {1, 4097}), UNSUPPORTED, SHAPE, b);
  EXPECT_REFUSAL(test, op, args, unadapted, 1, INVALID_ARGUMENT, SHAPE, a);
  for (const int64_t mask : {-1, 4})
    EXPECT_REFUSAL(test, op, args, unadapted, mask, INVALID_ARGUMENT, VALUE, unadapted);
  for (const int64_t start : {-1, 64, 300})
    EXPECT_REFUSAL(test, op, args, second_start, start, INVALID_ARGUMENT, VALUE, second_start);
  for (const int64_t start : {-1, 26, 27, 64})
    EXPECT_REFUSAL(test, op, args, third_start, start, INVALID_ARGUMENT, VALUE, third_start);
  Args one_layer = args;
  one_layer.second_start = 0;
  EXPECT_REFUSAL(test, op, one_layer, third_start, 40, INVALID_ARGUMENT, VALUE, third_start);
  for (const double value : {kNan, kInfinity})
    EXPECT_REFUSAL(test, op, args, scaling, value, INVALID_ARGUMENT, VALUE, scaling);
  EXPECT_REFUSAL(test, op, args, projected, test.Output(kF32, {4, 16}), INVALID_ARGUMENT, DTYPE,
                 projected);
}

template <class Args>
void ExpectBadGradientsRefused(OpTester& test, const OperatorOf<Args>& op, const Args& args) {
  ExpectBadAdaptersRefused(test, op, args);
  EXPECT_REFUSAL(test, op, args, dx, kAbsent, INVALID_ARGUMENT, COMBINATION, dsum);
  EXPECT_REFUSAL(test, op, args, projected, kAbsent, INVALID_ARGUMENT, COMBINATION, db);
  EXPECT_REFUSAL(test, op, args, accumulate, 2, INVALID_ARGUMENT, VALUE, accumulate);
  const Tensor other_dtype = test.Output(args.a.dtype == kF32 ? kBF16 : kF32, ShapeOf(args.a));
  EXPECT_REFUSAL(test, op, args, da, other_dtype, INVALID_ARGUMENT, DTYPE, da);
}

TEST_P(LoraLinear, RefusesBadArguments) {
  OpTester test = MakeTester();
  const Passes passes = DrawPasses(test, {4, 48, 64, 8, {27}});
  const ForwardArgs& forward = passes.forward;
  ExpectBadAdaptersRefused(test, kForward, forward);
  ExpectBadGradientsRefused(test, kBackward, passes.backward);
  EXPECT_REFUSAL(test, kForward, forward, weight, test.Normal(kF32, {64, 48}), INVALID_ARGUMENT,
                 DTYPE, weight);
  EXPECT_REFUSAL(test, kForward, forward, bias, test.Normal(kF32, {64}), INVALID_ARGUMENT, DTYPE,
                 bias);
  EXPECT_REFUSAL(test, kForward, forward, y, kAbsent, INVALID_ARGUMENT, MISSING, y);
  EXPECT_REFUSAL(test, kForward, forward, projected, kAbsent, INVALID_ARGUMENT, MISSING, projected);
  EXPECT_REFUSAL(test, kBackward, passes.backward, x, kAbsent, INVALID_ARGUMENT, COMBINATION, da);
}

TEST_P(Int8LoraLinear, RefusesBadArguments) {
  OpTester test = MakeTester();
  const Int8Passes passes = Quantized(test, DrawPasses(test, {4, 48, 64, 8, {27}}));
  const Int8ForwardArgs& forward = passes.forward;
  const Int8BackwardArgs& backward = passes.backward;
  ExpectBadAdaptersRefused(test, kInt8Forward, forward);
  ExpectBadGradientsRefused(test, kInt8Backward, backward);
  EXPECT_REFUSAL(test, kInt8Forward, forward, q, Slice(forward.q, 1, 0, 48), INVALID_ARGUMENT,
                 SHAPE, q);
  EXPECT_REFUSAL(test, kInt8Forward, forward, weight_scale, kAbsent, INVALID_ARGUMENT, MISSING,
                 weight_scale);
  EXPECT_REFUSAL(test, kInt8Backward, backward, weight_transposed, forward.weight_q,
                 INVALID_ARGUMENT, SHAPE, weight_transposed);
  EXPECT_REFUSAL(test, kInt8Backward, backward, weight_transposed, kAbsent, INVALID_ARGUMENT,
                 COMBINATION, dx);
  EXPECT_REFUSAL(test, kInt8Backward, backward, x_q, kAbsent, INVALID_ARGUMENT, COMBINATION, da);
  EXPECT_REFUSAL(test, kInt8Backward, backward, x_scale, kAbsent, INVALID_ARGUMENT, MISSING,
                 x_scale);
}

// It has tests of its own.
const auto kDequantize = OPERATOR(
    conv_rot_dequantize, [](OpTester&, const Args&) {}, INPUT(q), INPUT(scale), OUTPUT(x));

// The weight's transpose, made from its INT8 copy alone.
stepfuse_int8_quantize_args Retransposed(OpTester& test, const Int8ForwardArgs& forward) {
  auto args = kDequantize.Defaults();
  args.q = forward.weight_q;
  args.scale = forward.weight_scale;
  args.x = test.Output(kBF16, ShapeOf(args.q));
  EXPECT_EQ(test.Try(kDequantize(args)), STEPFUSE_OK) << stepfuse_last_error();
  return Quantize(test, Slice(args.x, 1, 0, Width(forward.a)), kOnlyColumns);
}

// y, dx, da and db, where the backward pass reads the forward pass's projected.
template <class Forward, class Backward>
std::vector<Values> RunLayer(OpTester& test, const OperatorOf<Forward>& forward_op, Forward forward,
                             const OperatorOf<Backward>& backward_op, Backward backward) {
  forward.bias = forward.addend = backward.dsum = kAbsent;
  backward.accumulate = 0;
  backward.projected = forward.projected;
  test.Check(forward_op(forward));
  test.Check(backward_op(backward));
  return {test.After(forward.y), test.After(backward.dx), test.After(backward.da),
          test.After(backward.db)};
}

// No result has more than three roundings to INT8, of 0.8% each, and eight to BF16, of 0.17%.
TEST_P(Int8LoraLinear, ErrsNoMoreThanRoundingToInt8Explains) {
  const double bound = std::sqrt(3 * 0.008 * 0.008 + 8 * 0.0017 * 0.0017);
  OpTester test = MakeTester();
  const Passes exact = DrawPasses(test, {70, 480, 500, 16, {261, 380, 2}, kF32});
  Int8Passes int8 = Quantized(test, exact);
  const auto transposed = Retransposed(test, int8.forward);
  int8.backward.weight_transposed = transposed.q_transposed;
  int8.backward.weight_scale = transposed.scale_transposed;
  const auto want = RunLayer(test, kForward, exact.forward, kBackward, exact.backward);
  const auto got = RunLayer(test, kInt8Forward, int8.forward, kInt8Backward, int8.backward);
  for (size_t i = 0; i < want.size(); ++i)
    EXPECT_LT(RelativeError(got[i], want[i]), bound) << "result " << i;
}

}  // namespace
}  // namespace stepfuse::test
