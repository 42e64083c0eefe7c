// Attention through plans, which on a GPU are cuDNN's. With portable kernels each has a trial too.
#include <gmock/gmock.h>

#include <future>

#include "ops/attention/sdpa_reference.h"
#include "support/suite.h"

namespace stepfuse::test::sdpa {
namespace {

using testing::HasSubstr;

class SdpaPlan : public OperatorTest {
 protected:
  void SetUp() override {
    OperatorTest::SetUp();
    if (IsSkipped() || HasFailure()) return;
    OpTester test = MakeTester();
    ForwardArgs args = Forward(test, {.seq = 128});
    if (Plan(args) == STEPFUSE_OK) return;
    ASSERT_THAT(stepfuse_last_error(), testing::ContainsRegex("no cuDNN|cannot load"));
    GTEST_SKIP() << stepfuse_last_error();
  }

  // Gives the arguments a plan in place of `tiled`.
  template <class Args>
  stepfuse_status Plan(Args& args) {
    stepfuse_sdpa_plan* plan = nullptr;
    stepfuse_status status = STEPFUSE_OK;
    args.tiled = 0;
    if constexpr (std::is_same_v<Args, ForwardArgs>) {
      status = stepfuse_sdpa_forward_plan(device().Launch().context, &args, &plan);
    } else {
      status = stepfuse_sdpa_backward_plan(device().Launch().context, &args, &plan);
    }
    args.plan = plans_.emplace_back(plan, stepfuse_sdpa_plan_destroy).get();
    return status;
  }

  // The bound is what a size query gives with no plan.
  template <class Args>
  void CheckPlanned(OpTester& test, const OperatorOf<Args>& op, Args args) {
    ASSERT_EQ(Plan(args), STEPFUSE_OK) << stepfuse_last_error() << "\n" << Describe(op(args));
    test.Check(op(args));
    stepfuse_workspace_size planned{}, bound{};
    op.workspace(device().abi_backend(), &args, &planned);
    args.plan = nullptr;
    op.workspace(device().abi_backend(), &args, &bound);
    EXPECT_LE(planned.least_bytes, bound.least_bytes) << Describe(op(args));
  }

  void CheckBothDirections(const Conditions& conditions, const Case& given,
                           bool deterministic = false) {
    OpTester test = MakeTester(conditions);
    const ForwardArgs forward = Forward(test, given);
    CheckPlanned(test, kForward, forward);
    BackwardArgs backward = Backward(test, given, forward);
    backward.deterministic = deterministic;
    CheckPlanned(test, kBackward, backward);
  }

 private:
  std::vector<std::shared_ptr<stepfuse_sdpa_plan>> plans_;
};

INSTANTIATE_ON(, SdpaPlan, Backends(true));

TEST_P(SdpaPlan, TakesACausalMaskOrNone) {
  CheckBothDirections({}, {.batch = 2, .seq = 200, .head_dim = 128, .shares_buffer = true});
  CheckBothDirections({}, {.dtype = kF16, .batch = 2, .seq = 128, .causal = false});
}

TEST_P(SdpaPlan, TakesOtherNumbersOfKeys) {
  CheckBothDirections({}, {.seq = 70, .kv_seq = 270, .is_head_major = true});
  CheckBothDirections({}, {.seq = 270, .kv_seq = 70, .kv_heads = 4});
}

TEST_P(SdpaPlan, TakesAWindow) {
  CheckBothDirections({}, {.seq = 400, .window = 130});
  CheckBothDirections({}, {.seq = 256, .window = 2});
}

TEST_P(SdpaPlan, TakesDocuments) {
  CheckBothDirections({}, {.seq = 300, .documents = {1, 0, 150, 1, 148, 0}, .shares_buffer = true});
  CheckBothDirections({.seed = 1}, {.seq = 140, .documents = std::vector<int64_t>(140, 1)});
}

TEST_P(SdpaPlan, TakesAWindowShorterThanADocument) {
  CheckBothDirections({}, {.seq = 500, .window = 40, .documents = {300, 1, 30, 169}});
}

TEST_P(SdpaPlan, TakesUnusualHeads) {
  const Case widest{.seq = 200, .heads = 2, .kv_heads = 1, .head_dim = 256, .window = 50};
  CheckBothDirections({}, widest);
  CheckBothDirections({}, {.seq = 200, .head_dim = 40, .causal = false, .documents = {150, 50}});
}

TEST_P(SdpaPlan, TakesOperandsWithStridesOfTheirOwn) {
  CheckBothDirections({.seed = 1, .placement = Placement::kPadded}, {.batch = 2, .seq = 150});
}

// With documents, cuDNN would write a gradient as if it had its input's strides.
TEST_P(SdpaPlan, TakesDocumentsOnlyWhereGradientsHaveTheirInputsStrides) {
  for (const uint64_t seed : {2, 3}) {
    OpTester test = MakeTester({.seed = seed, .placement = Placement::kPadded});
    const Case given{.seq = 300, .documents = {140, 1, 159}};
    const ForwardArgs forward = Forward(test, given);
    CheckPlanned(test, kForward, forward);
    BackwardArgs args = Backward(test, given, forward);
    EXPECT_EQ(Plan(args), OnGpu() ? STEPFUSE_UNSUPPORTED : STEPFUSE_OK);

    const auto with_strides_of = [&](Tensor input) {
      input.data = test.Output(kBF16, {SpanBytes(input) / 2}).data;
      return input;
    };
    args.dq = with_strides_of(args.q);
    args.dk = with_strides_of(args.k);
    args.dv = seed == 2 ? with_strides_of(args.v) : kAbsent;
    CheckPlanned(test, kBackward, args);
  }
}

TEST_P(SdpaPlan, ServesTwoThreadsOnTheirOwnStreams) {
  OpTester model = MakeTester();
  ForwardArgs planned = Forward(model, {.seq = 256});
  ASSERT_EQ(Plan(planned), STEPFUSE_OK);
  const auto work = [&](uint64_t seed) {
    Device own = device().Sibling();
    OpTester test(own, {.seed = seed, .execution = Execution::kRepeated, .repeats = 20});
    ForwardArgs args = Forward(test, {.seq = 256});
    args.scale = planned.scale;
    args.tiled = 0;
    args.plan = planned.plan;
    test.Check(kForward(args));
  };
  std::future<void> other = std::async(std::launch::async, work, 1);
  work(2);
  other.get();
}

TEST_P(SdpaPlan, ServesEachLongestWithinATile) {
  OpTester test = MakeTester();
  ForwardArgs args = Forward(test, {.seq = 200, .window = 100, .documents = {60, 70, 70}});
  args.longest = 128;
  ASSERT_EQ(Plan(args), STEPFUSE_OK);
  args.longest = 70;
  test.Check(kForward(args));
  EXPECT_INVALID(test, kForward, args, longest, 129);
}

TEST_P(SdpaPlan, MakesOnlyTheGradientsAskedFor) {
  for (const Case& given : {Case{.seq = 130}, {.seq = 130, .documents = {100, 30}}}) {
    OpTester test = MakeTester();
    const ForwardArgs tiled = Forward(test, given);
    test.Check(kForward(tiled));
    BackwardArgs backward = Backward(test, given, tiled);
    backward.dq = backward.dv = kAbsent;
    CheckPlanned(test, kBackward, backward);
  }
}

// Short documents repeat too, since no sum has more than two parts.
TEST_P(SdpaPlan, ReplaysFromAGraph) {
  CheckBothDirections({.execution = Execution::kGraph}, {.batch = 2, .seq = 100});
  CheckBothDirections({.execution = Execution::kGraph}, {.seq = 150, .documents = {60, 30, 60}});
}

TEST_P(SdpaPlan, StaysOnItsStreamAndRepeatsOnRequest) {
  CheckBothDirections({.execution = Execution::kStalled}, {.seq = 640}, true);
}

TEST_P(SdpaPlan, NeverHidesUnsoundOffsets) {
  OpTester test = MakeTester();
  const Case given{.seq = 8, .documents = {3, 3, 2}};
  ForwardArgs forward = Forward(test, given);
  forward.longest = 4;
  test.Check(kForward(forward));
  BackwardArgs backward = Backward(test, given, forward);
  std::vector calls{kBackward(backward), kForward(forward)};
  ASSERT_EQ(Plan(backward), STEPFUSE_OK);
  ASSERT_EQ(Plan(forward), STEPFUSE_OK);
  calls.insert(calls.end(), {kBackward(backward), kForward(forward)});

  for (const Values& offsets :
       {Values{1, 3, 6, 8}, {0, 3, 6, 7}, {0, 4, 3, 8}, {0, 1, 6, 8}, {0, -2e9, 2e9, 8}}) {
    test.Write(forward.offsets, offsets);
    for (const Call& call : calls) {
      if (!OnGpu()) {
        test.ExpectRefused(call, STEPFUSE_INVALID_ARGUMENT, "offsets");
        continue;
      }
      ASSERT_EQ(test.Try(call), STEPFUSE_OK);
      for (const Tensor& output : call.Outputs()) {
        EXPECT_THAT(test.After(output), testing::Each(testing::IsNan()));
      }
      test.Rewind();
    }
  }
}

TEST_P(SdpaPlan, ServesOnlyItsOwnCase) {
  OpTester test = MakeTester();
  ForwardArgs args = Forward(test, {.seq = 128});
  ASSERT_EQ(Plan(args), STEPFUSE_OK);
  EXPECT_THAT(stepfuse_sdpa_plan_description(args.plan),
              testing::StartsWith(OnGpu() ? "cuDNN 9." : "tiled"));
  EXPECT_INVALID(test, kForward, args, causal, 0);
  EXPECT_INVALID(test, kForward, args, window, 5);
  EXPECT_INVALID(test, kForward, args, scale, 7);
  EXPECT_INVALID(test, kForward, args, tiled, 1);
  EXPECT_INVALID(test, kForward, args, v, Slice(test.Normal(kBF16, {1, 128, 3, 64}), 2, 0, 2));
  EXPECT_INVALID(test, kBackward, Backward(test, {.seq = 128}, args), plan, args.plan);

  args.v = test.Normal(kBF16, ShapeOf(args.v));
  test.Check(kForward(args));
  if (!OnGpu()) return;
  EXPECT_INVALID(test, kForward, args, plan, nullptr);
  EXPECT_UNSUPPORTED(test, kForward, args, v, Moved(args.v, 2));
  OpTester on_cpu(Device::Shared(Backend::kCpu), {});
  ForwardArgs elsewhere = Forward(on_cpu, {.seq = 128});
  elsewhere.scale = args.scale;
  elsewhere.tiled = 0;
  EXPECT_INVALID(on_cpu, kForward, elsewhere, plan, args.plan);
}

TEST_P(SdpaPlan, SaysWhyCudnnCannotServe) {
  OpTester test = MakeTester();
  for (const auto& [given, reason] : {std::pair{Case{.dtype = kF32, .seq = 8}, "q is F32"},
                                      {{.seq = 8, .head_dim = 12}, "a multiple of 8"}}) {
    ForwardArgs args = Forward(test, given);
    EXPECT_EQ(Plan(args), OnGpu() ? STEPFUSE_UNSUPPORTED : STEPFUSE_OK);
    if (!OnGpu()) continue;
    EXPECT_THAT(stepfuse_last_error(), HasSubstr(reason));
  }
}

TEST_P(SdpaPlan, RefusesNullPointers) {
  OpTester test = MakeTester();
  const ForwardArgs args = Forward(test, {.seq = 8});
  stepfuse_context* const context = device().Launch().context;
  stepfuse_sdpa_plan* plan = nullptr;
  EXPECT_EQ(stepfuse_sdpa_forward_plan(nullptr, &args, &plan), STEPFUSE_INVALID_ARGUMENT);
  EXPECT_EQ(stepfuse_sdpa_forward_plan(context, nullptr, &plan), STEPFUSE_INVALID_ARGUMENT);
  EXPECT_EQ(stepfuse_sdpa_forward_plan(context, &args, nullptr), STEPFUSE_INVALID_ARGUMENT);
}

}  // namespace
}  // namespace stepfuse::test::sdpa
