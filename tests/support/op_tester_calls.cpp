// The part of OpTester that runs calls.
#include <stdexcept>

#include "support/op_tester.h"

namespace stepfuse::test {
namespace {

std::string DescribeFailure(stepfuse_status status) {
  return std::string(stepfuse_status_name(status)) + ": " + stepfuse_last_error();
}

Tensor WithRows(Tensor view, int64_t rows) {
  view.shape[0] = rows;
  return view;
}

void FillWithZeros(Device& device, const Tensor& view) {
  stepfuse_fill_args fill;
  stepfuse_fill_init(&fill, sizeof fill);
  fill.out = view;
  const stepfuse_launch launch = device.Launch();
  if (stepfuse_fill(&launch, &fill) != STEPFUSE_OK) throw std::runtime_error(stepfuse_last_error());
}

}  // namespace

// Arguments that the query refuses get no workspace, and the call itself then gives the reason.
stepfuse_workspace_size OpTester::QueryWorkspace(const Call& call) const {
  stepfuse_workspace_size size{};
  const stepfuse_status status = call.op->workspace(device_.abi_backend(), call.args.data(), &size);
  return status == STEPFUSE_OK ? size : stepfuse_workspace_size{};
}

void OpTester::Prepare(const Call& call, std::optional<int64_t> workspace_bytes) {
  call_ = call;
  replay_ = nullptr;
  if (!workspace_bytes) {
    const auto [least, preferred] = QueryWorkspace(call);
    workspace_bytes = least + std::llround((preferred - least) * conditions_.workspace_share) +
                      conditions_.spare_workspace_bytes;
  }
  workspace_.emplace(device_, *workspace_bytes, conditions_.workspace_misalignment);
}

void OpTester::Enqueue(const Call& call) {
  const stepfuse_status status = call.Run(workspace_->Launch());
  if (status != STEPFUSE_OK) Fail(DescribeFailure(status));
}

stepfuse_status OpTester::RunDirectly() {
  stepfuse_status status = STEPFUSE_OK;
  memory_.BeginCall();
  memory_.Upload();
  device_.stream().FromAnotherDevice([&] { status = call_.Run(workspace_->Launch()); });
  memory_.Download();
  ExpectNoStrayWrite(status == STEPFUSE_OK ? call_.Outputs() : Tensors{});
  return status;
}

void OpTester::RunAsTailOfBatch() {
  struct Extended {
    Tensor original;
    Tensor tail;
    Block block;
  };
  std::vector<Extended> extended;
  Stream& stream = device_.stream();
  memory_.BeginCall();
  memory_.Upload();

  const Call original = call_;
  Call whole = original;
  for (const Field& field : original.GivenFields()) {
    const Tensor view = original.TensorOf(field);
    if (view.rank == 0 || view.shape[0] != kTailRows) continue;
    Tensor batch = WithRows(view, conditions_.batch_rows);
    const Block block = device_.Allocate(SpanBytes(batch));
    batch.data = block.get();
    const Tensor tail = Slice(batch, 0, conditions_.batch_rows - kTailRows, kTailRows);
    FillWithZeros(device_, batch);
    stream.Copy(tail.data, view.data, SpanBytes(view));
    whole = whole.WithTensor(field, batch);
    extended.push_back({view, tail, block});
  }
  Prepare(whole, std::nullopt);
  call_ = original;
  Enqueue(whole);

  for (const auto& [view, tail, block] : extended)
    stream.Copy(view.data, tail.data, SpanBytes(view));
  memory_.Download();
  ExpectNoStrayWrite(call_.Outputs());
}

// The workspace is left as the last run left it, which must make no difference.
void OpTester::RunAgain() {
  const Tensors outputs = call_.Outputs();
  const std::vector<Bytes> direct = Bits(outputs);
  const int runs = conditions_.execution == Execution::kRepeated ? conditions_.repeats : 1;
  for (int run = 0; run < runs; ++run) {
    if (conditions_.execution == Execution::kStalled) {
      memory_.UploadLate();
    } else {
      memory_.Upload(outputs);
    }
    if (replay_) {
      replay_();
    } else {
      Enqueue(call_);
    }
    memory_.Download(outputs);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (Bits(outputs[i]) != direct[i])
        return ReportFault(outputs[i], " differs from the first run's");
    }
  }
}

void OpTester::RunAndVerify() {
  if (conditions_.batch_rows != 0) {
    RunAsTailOfBatch();
  } else if (const stepfuse_status status = RunDirectly(); status != STEPFUSE_OK) {
    return Fail(DescribeFailure(status));
  }
  call_.op->verify(*this, call_.args.data());
  if (conditions_.execution != Execution::kDirect) RunAgain();
}

void OpTester::Check(const Call& call) {
  // Once a call has failed, the calls that use its outputs can only add noise.
  if (failure_count_ > 0) return;
  if (probe_) probe_(*this, call);
  WithCallNamed([&] {
    Prepare(call, std::nullopt);
    // Capturing comes first, so that any set-up on first use has to be capturable too.
    if (conditions_.execution == Execution::kGraph) {
      memory_.Poison();
      replay_ = device_.stream().Capture([this] { Enqueue(call_); });
    }
    RunAndVerify();
  });
}

void OpTester::CheckReplay() {
  WithCallNamed([this] { RunAndVerify(); });
}

stepfuse_status OpTester::Try(const Call& call, std::optional<int64_t> workspace_bytes) {
  stepfuse_status status = STEPFUSE_OK;
  WithCallNamed([&] {
    Prepare(call, workspace_bytes);
    status = RunDirectly();
  });
  return status;
}

void OpTester::ExpectRefused(const Call& call, stepfuse_status status, const std::string& culprit) {
  const stepfuse_status got = Try(call);
  if (got == status && Names(stepfuse_last_error(), culprit)) return ExpectCause();
  Fail(std::string("want ") + stepfuse_status_name(status) + " naming " + culprit + ", got " +
       (got == STEPFUSE_OK ? "success" : DescribeFailure(got)));
  Rewind();
}

void OpTester::ExpectCause(std::initializer_list<stepfuse_error_kind> kinds) {
  const std::string message = stepfuse_last_error();
  const std::string field = stepfuse_last_error_field();
  const stepfuse_error_kind kind = stepfuse_last_error_kind();
  const bool is_listed = std::any_of(call_.op->fields.begin(), call_.op->fields.end(),
                                     [&](const Field& known) { return field == known.name; });
  const bool leads_message =
      message.starts_with("stepfuse_" + std::string(call_.op->name) + ": " + field);
  const bool kind_fits = kinds.size() == 0 ? kind != STEPFUSE_ERROR_OTHER
                                           : std::count(kinds.begin(), kinds.end(), kind) > 0;
  if (kind_fits && ((is_listed && leads_message) || field == "struct_size")) return;
  Fail("kind " + std::to_string(kind) + " and field '" + field + "' do not fit: " + message);
}

// A fault in a kernel shows up in some later copy, whose message does not say what ran.
void OpTester::WithCallNamed(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    throw std::runtime_error(DescribeCall() + "\n  " + error.what());
  }
}

}  // namespace stepfuse::test
