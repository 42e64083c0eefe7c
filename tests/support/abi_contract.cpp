// Shared tests: an operator keeps the promises of core.h about structs, errors and workspaces.
// Each probe corrupts a sound call; the sound call then runs, and must still be right.
#include "support/suite.h"

namespace stepfuse::test {
namespace {

constexpr std::byte kGarbage{0x5a};

using Probe = void (*)(OpTester& test, const Call& call);

// A few seeds, because some tensors are given only with some options.
void ProbeEachCall(Device& device, Exercise exercise, Probe probe) {
  for (const uint64_t seed : {1, 2, 3}) {
    OpTester test(device, {.seed = seed});
    test.SetProbe(probe);
    exercise(test, kBF16, TypicalShape());
  }
}

Call Initialised(const Operator& op) {
  Call call{&op, Bytes(op.args_bytes, kGarbage)};
  EXPECT_EQ(op.init(call.args.data(), op.args_bytes), STEPFUSE_OK) << op.name;
  return call;
}

// `call` as a caller whose struct is `bytes` long would make it.
Call WithStructSize(Call call, uint64_t bytes, std::byte beyond) {
  call.args.resize(std::min(bytes, call.op->args_bytes));
  call.args.resize(std::max(bytes, call.op->args_bytes), beyond);
  call.Set(0, bytes);
  return call;
}

// The status of `call`, and what it leaves in `outputs`.
std::pair<stepfuse_status, std::vector<Bytes>> Outcome(OpTester& test, const Call& call,
                                                       const Tensors& outputs) {
  const stepfuse_status status = test.Try(call);
  std::vector<Bytes> bits = test.Bits(outputs);
  test.Rewind();
  return {status, std::move(bits)};
}

// Where two tensors disagree, the error may name either.
void ExpectRefusedAs(OpTester& test, const Call& call,
                     std::initializer_list<stepfuse_error_kind> kinds, const std::string& fault) {
  const stepfuse_status status = test.Try(call);
  test.Rewind();
  if (status != STEPFUSE_INVALID_ARGUMENT && status != STEPFUSE_UNSUPPORTED) {
    return test.Fail(fault + " gave " + stepfuse_status_name(status));
  }
  test.ExpectCause(kinds);
}

void ExpectFieldRefused(OpTester& test, const Call& call, const Field& field, const Tensor& view,
                        stepfuse_error_kind kind,
                        stepfuse_status status = STEPFUSE_INVALID_ARGUMENT) {
  test.ExpectRefused(call.WithTensor(field, view), status, field.name);
  EXPECT_STREQ(stepfuse_last_error_field(), field.name) << stepfuse_last_error();
  EXPECT_EQ(stepfuse_last_error_kind(), kind) << stepfuse_last_error();
}

void ProbeDefaults(OpTester& /*test*/, const Call& call) {
  const Call defaults = Initialised(*call.op);
  EXPECT_EQ(defaults.Get<uint64_t>(0), call.op->args_bytes);
  EXPECT_EQ(Describe(defaults), call.op->name) << "these are not the documented defaults";

  size_t offset = sizeof(uint64_t);
  for (const Field& field : call.op->fields) {
    EXPECT_EQ(field.offset, offset) << "padding or an unlisted field before " << field.name;
    offset += field.Size();
  }
  EXPECT_EQ(offset, call.op->args_bytes) << call.op->name << " ends in an unlisted field";
}

void ProbeOlderStructs(OpTester& test, const Call& call) {
  const Call defaults = Initialised(*call.op);
  for (const Field& first_unknown : call.op->fields) {
    const size_t size = first_unknown.offset;
    Call spelled_out = call;
    std::copy(defaults.args.begin() + size, defaults.args.end(), spelled_out.args.begin() + size);
    const auto want = Outcome(test, spelled_out, call.Outputs());

    // The fields beyond struct_size keep their values, which must not be read.
    Call older = call;
    older.Set<uint64_t>(0, size);
    if (Outcome(test, older, call.Outputs()) != want) {
      test.Fail(std::string("a struct that ends before ") + first_unknown.name +
                " does not get the defaults");
    }

    Call initialised{call.op, Bytes(call.op->args_bytes, kGarbage)};
    call.op->init(initialised.args.data(), size);
    EXPECT_TRUE(initialised.args == WithStructSize(defaults, size, kGarbage).args)
        << call.op->name << "_init with a struct that ends before " << first_unknown.name;
  }
  test.ExpectRefused(WithStructSize(call, 0, kGarbage), STEPFUSE_INVALID_ARGUMENT, "struct_size");
}

void ProbeNewerStructs(OpTester& test, const Call& call) {
  const size_t size = call.op->args_bytes + 24;
  Call newer = WithStructSize(call, size, std::byte{0});
  if (Outcome(test, call, call.Outputs()) != Outcome(test, newer, call.Outputs())) {
    test.Fail("trailing zeros change the outcome");
  }
  newer.args.back() = std::byte{1};
  const stepfuse_status status = test.Try(newer);
  EXPECT_TRUE(status == STEPFUSE_UNSUPPORTED || status == STEPFUSE_INVALID_ARGUMENT)
      << call.op->name << " with an unknown field set gave " << stepfuse_status_name(status);

  Call initialised{call.op, Bytes(size, kGarbage)};
  call.op->init(initialised.args.data(), size);
  EXPECT_TRUE(initialised.args == WithStructSize(Initialised(*call.op), size, std::byte{0}).args)
      << call.op->name << "_init must zero the fields that it does not know";
}

void ProbeMissingTensors(OpTester& test, const Call& call) {
  // Gradients are optional, so a backward pass may need no tensor at all.
  if (test.Try(Initialised(*call.op)) != STEPFUSE_OK) test.ExpectCause({STEPFUSE_ERROR_MISSING});
  test.Rewind();
}

void ProbeMalformedViews(OpTester& test, const Call& call) {
  static constexpr std::pair<stepfuse_error_kind, void (*)(Tensor&)> kCorruptions[] = {
      {STEPFUSE_ERROR_NULL_DATA, [](Tensor& view) { view.data = nullptr; }},
      {STEPFUSE_ERROR_DTYPE, [](Tensor& view) { view.dtype = 99; }},
      {STEPFUSE_ERROR_SHAPE, [](Tensor& view) { view.rank = -1; }},
      {STEPFUSE_ERROR_SHAPE, [](Tensor& view) { view.rank = STEPFUSE_MAX_RANK + 1; }},
      {STEPFUSE_ERROR_SHAPE,
       [](Tensor& view) { view.rank = std::max(view.rank, 1), view.shape[0] = -1; }},
      {STEPFUSE_ERROR_VALUE, [](Tensor& view) { view.reserved[3] = 1; }},
  };
  for (const Field& field : call.GivenFields()) {
    for (const auto& [kind, corrupt] : kCorruptions) {
      Tensor view = call.TensorOf(field);
      corrupt(view);
      ExpectFieldRefused(test, call, field, view, kind);
    }
    const Tensor view = call.TensorOf(field);
    if (SizeOf(view.dtype) > 1) {
      ExpectFieldRefused(test, call, field, Moved(view, 1), STEPFUSE_ERROR_LAYOUT);
    }
    if (view.rank > 0) {
      ExpectFieldRefused(test, call, field, WithStride(view, 0, -1), STEPFUSE_ERROR_LAYOUT,
                         STEPFUSE_UNSUPPORTED);
    }
  }
}

void ProbeMismatches(OpTester& test, const Call& call) {
  const std::vector<Field> fields = call.GivenFields();
  const auto is_array = [&](const Field& field) { return Count(call.TensorOf(field)) > 1; };
  const bool shapes_must_agree = std::count_if(fields.begin(), fields.end(), is_array) > 1;
  for (const Field& field : fields) {
    const Tensor view = call.TensorOf(field);
    const std::string name = field.name;
    if (field.kind != Field::Kind::kScalar && view.dtype != kU8) {
      ExpectRefusedAs(test, call.WithTensor(field, WithDtype(view, kU8)), {STEPFUSE_ERROR_DTYPE},
                      name + " as U8");
    }
    if (view.rank == 0) {
      const Call changed = call.WithTensor(field, DenseView(view.data, view.dtype, {2}));
      test.ExpectRefused(changed, STEPFUSE_INVALID_ARGUMENT, name);
      test.ExpectCause({STEPFUSE_ERROR_SHAPE});
    } else if (shapes_must_agree && Width(view) > 1) {
      const Call changed = call.WithTensor(field, Slice(view, -1, 0, Width(view) - 1));
      // The slice also leaves gaps between rows, which some operators refuse first.
      ExpectRefusedAs(test, changed, {STEPFUSE_ERROR_SHAPE, STEPFUSE_ERROR_LAYOUT},
                      "a shorter " + name);
    }
  }
}

void ProbeOverlaps(OpTester& test, const Call& call) {
  for (const Field& output : call.GivenFields()) {
    const Tensor view = call.TensorOf(output);
    if (output.kind != Field::Kind::kOutput || Count(view) < 2) continue;
    if (view.shape[0] > 1) {
      ExpectRefusedAs(test, call.WithTensor(output, WithStride(view, 0, 0)),
                      {STEPFUSE_ERROR_LAYOUT}, std::string(output.name) + " with stride 0");
    }
    for (const Field& other : call.GivenFields()) {
      const Tensor twin = call.TensorOf(other);
      if (other.offset == output.offset || twin.dtype != view.dtype) continue;
      if (ShapeOf(twin) != ShapeOf(view)) continue;
      ExpectRefusedAs(test, call.WithTensor(output, Moved(twin, SizeOf(twin.dtype))),
                      {STEPFUSE_ERROR_OVERLAP},
                      std::string(output.name) + " one element into " + other.name);
    }
  }
}

void ProbeShortWorkspace(OpTester& test, const Call& call) {
  stepfuse_workspace_size size{};
  ASSERT_EQ(call.op->workspace(test.device().abi_backend(), call.args.data(), &size), STEPFUSE_OK);
  if (size.least_bytes == 0) return;
  if (test.Try(call, size.least_bytes - 1) != STEPFUSE_WORKSPACE_TOO_SMALL) {
    return test.Fail("a workspace one byte short is not refused as too small");
  }
  EXPECT_EQ(stepfuse_last_error_kind(), STEPFUSE_ERROR_WORKSPACE);
  EXPECT_TRUE(Names(stepfuse_last_error(), std::to_string(size.least_bytes)))
      << "the message does not give the least size: " << stepfuse_last_error();

  stepfuse_launch launch = test.device().Launch();
  launch.workspace_bytes = size.least_bytes;
  EXPECT_NE(call.Run(launch), STEPFUSE_OK) << call.op->name << " with a null workspace";
}

void ProbeWorkspaceQueries(OpTester& /*test*/, const Call& call) {
  Call without_data = call;
  for (const Field& field : call.GivenFields()) {
    Tensor view = call.TensorOf(field);
    view.data = nullptr;
    without_data = without_data.WithTensor(field, view);
  }
  SCOPED_TRACE(Describe(call));
  stepfuse_workspace_size size{};
  for (const stepfuse_backend backend : {STEPFUSE_BACKEND_CPU, STEPFUSE_BACKEND_CUDA}) {
    stepfuse_workspace_size blind{1, 0};
    ASSERT_EQ(call.op->workspace(backend, call.args.data(), &size), STEPFUSE_OK);
    ASSERT_EQ(call.op->workspace(backend, without_data.args.data(), &blind), STEPFUSE_OK);
    EXPECT_LE(size.least_bytes, size.preferred_bytes);
    EXPECT_EQ(blind.least_bytes, size.least_bytes);
    EXPECT_EQ(blind.preferred_bytes, size.preferred_bytes);
  }
  EXPECT_EQ(call.op->workspace(99, call.args.data(), &size), STEPFUSE_INVALID_ARGUMENT);
}

void ProbeNullPointers(OpTester& test, const Call& call) {
  const Operator& op = *call.op;
  const stepfuse_launch launch = test.device().Launch();
  stepfuse_launch without_context = launch;
  without_context.context = nullptr;
  stepfuse_workspace_size size{};
  for (const stepfuse_status status :
       {op.init(nullptr, op.args_bytes), op.workspace(STEPFUSE_BACKEND_CPU, nullptr, &size),
        op.workspace(STEPFUSE_BACKEND_CPU, call.args.data(), nullptr), op.run(&launch, nullptr),
        op.run(nullptr, call.args.data()), call.Run(without_context)}) {
    EXPECT_EQ(status, STEPFUSE_INVALID_ARGUMENT) << op.name;
  }
}

#define TEST_PROBE(name, probe) \
  TEST_P(Contract, name) { ProbeEachCall(device(), GetParam().exercise, probe); }

TEST_PROBE(HasTheDocumentedDefaults, ProbeDefaults)
TEST_PROBE(ServesALargeRangeOfOlderStructs, ProbeOlderStructs)
TEST_PROBE(ServesNewerStructsThatAskForNothingNew, ProbeNewerStructs)
TEST_PROBE(RefusesMissingTensors, ProbeMissingTensors)
TEST_PROBE(RefusesALargeRangeOfMalformedViews, ProbeMalformedViews)
TEST_PROBE(RefusesMismatchedShapesAndDtypes, ProbeMismatches)
TEST_PROBE(RefusesOverlaps, ProbeOverlaps)
TEST_PROBE(RefusesAShortWorkspace, ProbeShortWorkspace)
TEST_PROBE(RefusesNullPointers, ProbeNullPointers)
TEST_PROBE(SizesItsWorkspaceWithoutDataOrGpu, ProbeWorkspaceQueries)

}  // namespace
}  // namespace stepfuse::test
