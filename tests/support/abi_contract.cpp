// Shared tests: an operator keeps the promises of core.h about structs, errors and workspaces.
// Each probe spoils a sound call; the sound call then runs, and must still be right.
#include "support/suite.h"

namespace stepfuse::test {
namespace {

constexpr std::byte kGarbage{0x5a};

using Probe = void (*)(Rig& rig, const Call& call);

// A few seeds, because some tensors are given only with some options.
void ProbeEachCall(Device& device, Exercise exercise, Probe probe) {
  for (const uint64_t seed : {1, 2, 3}) {
    Rig rig(device, {.seed = seed});
    rig.SetProbe(probe);
    exercise(rig, kBF16, TypicalShape());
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
std::pair<stepfuse_status, std::vector<Bytes>> Outcome(Rig& rig, const Call& call,
                                                       const Tensors& outputs) {
  const stepfuse_status status = rig.Try(call);
  std::vector<Bytes> bits = rig.Bits(outputs);
  rig.Rewind();
  return {status, std::move(bits)};
}

// Where two tensors disagree, a message may name either.
void ExpectRefusedByAnyName(Rig& rig, const Call& call, const std::string& fault) {
  const stepfuse_status status = rig.Try(call);
  rig.Rewind();
  if (status != STEPFUSE_INVALID_ARGUMENT && status != STEPFUSE_UNSUPPORTED) {
    return rig.Fail(fault + " gave " + stepfuse_status_name(status));
  }
  for (const Field& field : call.op->fields) {
    if (Names(stepfuse_last_error(), field.name)) return;
  }
  rig.Fail(fault + " gave a message that names no field: " + stepfuse_last_error());
}

void ProbeDefaults(Rig& /*rig*/, const Call& call) {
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

void ProbeOlderStructs(Rig& rig, const Call& call) {
  const Call defaults = Initialised(*call.op);
  for (const Field& first_unknown : call.op->fields) {
    const size_t size = first_unknown.offset;
    Call spelled_out = call;
    std::copy(defaults.args.begin() + size, defaults.args.end(), spelled_out.args.begin() + size);
    const auto want = Outcome(rig, spelled_out, call.Outputs());

    // The fields beyond struct_size keep their values, which must not be read.
    Call older = call;
    older.Set<uint64_t>(0, size);
    if (Outcome(rig, older, call.Outputs()) != want) {
      rig.Fail(std::string("a struct that ends before ") + first_unknown.name +
               " does not get the defaults");
    }

    Call initialised{call.op, Bytes(call.op->args_bytes, kGarbage)};
    call.op->init(initialised.args.data(), size);
    EXPECT_TRUE(initialised.args == WithStructSize(defaults, size, kGarbage).args)
        << call.op->name << "_init with a struct that ends before " << first_unknown.name;
  }
  rig.ExpectRefused(WithStructSize(call, 0, kGarbage), STEPFUSE_INVALID_ARGUMENT, "struct_size");
}

void ProbeNewerStructs(Rig& rig, const Call& call) {
  const size_t size = call.op->args_bytes + 24;
  Call newer = WithStructSize(call, size, std::byte{0});
  if (Outcome(rig, call, call.Outputs()) != Outcome(rig, newer, call.Outputs())) {
    rig.Fail("trailing zeros change the outcome");
  }
  newer.args.back() = std::byte{1};
  const stepfuse_status status = rig.Try(newer);
  EXPECT_TRUE(status == STEPFUSE_UNSUPPORTED || status == STEPFUSE_INVALID_ARGUMENT)
      << call.op->name << " with an unknown field set gave " << stepfuse_status_name(status);

  Call initialised{call.op, Bytes(size, kGarbage)};
  call.op->init(initialised.args.data(), size);
  EXPECT_TRUE(initialised.args == WithStructSize(Initialised(*call.op), size, std::byte{0}).args)
      << call.op->name << "_init must zero the fields that it does not know";
}

void ProbeMalformedViews(Rig& rig, const Call& call) {
  using Spoil = void (*)(Tensor&);
  static constexpr Spoil kSpoils[] = {
      [](Tensor& view) { view.data = nullptr; },
      [](Tensor& view) { view.dtype = 99; },
      [](Tensor& view) { view.rank = -1; },
      [](Tensor& view) { view.rank = STEPFUSE_MAX_RANK + 1; },
      [](Tensor& view) { view.rank = std::max(view.rank, 1), view.shape[0] = -1; },
      [](Tensor& view) { view.reserved[3] = 1; },
  };
  for (const Field& field : call.GivenFields()) {
    for (const Spoil spoil : kSpoils) {
      Tensor view = call.TensorOf(field);
      spoil(view);
      rig.ExpectRefused(call.WithTensor(field, view), STEPFUSE_INVALID_ARGUMENT, field.name);
    }
    const Tensor view = call.TensorOf(field);
    if (SizeOf(view.dtype) > 1) {
      rig.ExpectRefused(call.WithTensor(field, Moved(view, 1)), STEPFUSE_INVALID_ARGUMENT,
                        field.name);
    }
    if (view.rank > 0) {
      rig.ExpectRefused(call.WithTensor(field, WithStride(view, 0, -1)), STEPFUSE_UNSUPPORTED,
                        field.name);
    }
  }
}

void ProbeMismatches(Rig& rig, const Call& call) {
  const std::vector<Field> fields = call.GivenFields();
  const auto is_array = [&](const Field& field) { return Count(call.TensorOf(field)) > 1; };
  const bool shapes_must_agree = std::count_if(fields.begin(), fields.end(), is_array) > 1;
  for (const Field& field : fields) {
    const Tensor view = call.TensorOf(field);
    const std::string name = field.name;
    if (field.kind != Field::Kind::kScalar && view.dtype != kU8) {
      ExpectRefusedByAnyName(rig, call.WithTensor(field, WithDtype(view, kU8)), name + " as U8");
    }
    if (view.rank == 0) {
      const Call changed = call.WithTensor(field, DenseView(view.data, view.dtype, {2}));
      rig.ExpectRefused(changed, STEPFUSE_INVALID_ARGUMENT, name);
    } else if (shapes_must_agree && Width(view) > 1) {
      const Call changed = call.WithTensor(field, Slice(view, -1, 0, Width(view) - 1));
      ExpectRefusedByAnyName(rig, changed, "a shorter " + name);
    }
  }
}

void ProbeOverlaps(Rig& rig, const Call& call) {
  for (const Field& output : call.GivenFields()) {
    const Tensor view = call.TensorOf(output);
    if (output.kind != Field::Kind::kOutput || Count(view) < 2) continue;
    if (view.shape[0] > 1) {
      ExpectRefusedByAnyName(rig, call.WithTensor(output, WithStride(view, 0, 0)),
                             std::string(output.name) + " with stride 0");
    }
    for (const Field& other : call.GivenFields()) {
      const Tensor twin = call.TensorOf(other);
      if (other.offset == output.offset || twin.dtype != view.dtype) continue;
      if (ShapeOf(twin) != ShapeOf(view)) continue;
      ExpectRefusedByAnyName(rig, call.WithTensor(output, Moved(twin, SizeOf(twin.dtype))),
                             std::string(output.name) + " one element into " + other.name);
    }
  }
}

void ProbeShortWorkspace(Rig& rig, const Call& call) {
  stepfuse_workspace_size size{};
  ASSERT_EQ(call.op->workspace(rig.device().abi_backend(), call.args.data(), &size), STEPFUSE_OK);
  if (size.least_bytes == 0) return;
  if (rig.Try(call, size.least_bytes - 1) != STEPFUSE_WORKSPACE_TOO_SMALL) {
    return rig.Fail("a workspace one byte short is not refused as too small");
  }
  EXPECT_TRUE(Names(stepfuse_last_error(), std::to_string(size.least_bytes)))
      << "the message does not give the least size: " << stepfuse_last_error();

  stepfuse_launch launch = rig.device().Launch();
  launch.workspace_bytes = size.least_bytes;
  EXPECT_NE(call.Run(launch), STEPFUSE_OK) << call.op->name << " with a null workspace";
}

void ProbeWorkspaceQueries(Rig& /*rig*/, const Call& call) {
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

void ProbeNullPointers(Rig& rig, const Call& call) {
  const Operator& op = *call.op;
  const stepfuse_launch launch = rig.device().Launch();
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
TEST_PROBE(RefusesALargeRangeOfMalformedViews, ProbeMalformedViews)
TEST_PROBE(RefusesMismatchedShapesAndDtypes, ProbeMismatches)
TEST_PROBE(RefusesOverlaps, ProbeOverlaps)
TEST_PROBE(RefusesAShortWorkspace, ProbeShortWorkspace)
TEST_PROBE(RefusesNullPointers, ProbeNullPointers)
TEST_PROBE(SizesItsWorkspaceWithoutDataOrGpu, ProbeWorkspaceQueries)

}  // namespace
}  // namespace stepfuse::test
