// One test case: it makes tensors, runs calls on them, and checks what they leave behind.
//
//   auto args = kSoftmax.Defaults();
//   args.x = test.Normal(kBF16, {4, 1023});
//   args.y = test.OutputLike(args.x);
//   test.Check(kSoftmax(args));
//
// Every call starts with NaN in its outputs and workspace, and must leave all other bytes alone:
// inputs, the gaps between strided rows, and the guards round each buffer.
#pragma once

#include "support/accuracy.h"
#include "support/conditions.h"
#include "support/operator.h"

namespace stepfuse::test {

class OpTester {
 public:
  OpTester(Device& device, const Conditions& conditions);

  Device& device() { return device_; }
  Conditions& conditions() { return conditions_; }
  Random& random() { return random_; }
  int tensor_count() const { return tensor_count_; }

  // Making tensors. Their strides and alignment follow from the layout and the conditions.

  Tensor Output(Dtype dtype, const Shape& shape, Layout layout = Layout::kRows);
  Tensor OutputLike(const Tensor& model, Layout layout = Layout::kRows);
  // `pattern` is repeated until it fills the tensor.
  Tensor Input(Dtype dtype, const Shape& shape, const Values& pattern,
               Layout layout = Layout::kRows);
  Tensor Normal(Dtype dtype, const Shape& shape, double mean = 0, double deviation = 1,
                Layout layout = Layout::kRows);
  void Write(const Tensor& view, const Values& pattern);
  // Frees every tensor, so that later calls do not pay for copying and checking them.
  void Release() { memory_.Release(); }

  // Choices that depend on the conditions.

  // Whether to give an optional tensor.
  bool Gives(double probability = 0.7);
  // Whether to let tensors or rows share memory.
  bool Shares(double probability = 0.3);
  // A new output like the first of `inputs`, or one of those that are given.
  Tensor OutputOver(std::initializer_list<Tensor> inputs, Layout layout = Layout::kRows);
  // An upstream gradient like `model`, sometimes with a row stride of 0.
  Tensor Upstream(const Tensor& model);
  // A gradient of T or F32, which holds values already if it is to be added to.
  Tensor ParameterGradient(Dtype activation, const Shape& shape, bool accumulate);
  // On the host, or in a one-element tensor beside a host value that must be ignored.
  stepfuse_scalar Scalar(double value, Dtype dtype = kF32);

  // Running calls.

  // Runs `call` under the conditions, and verifies its outputs.
  void Check(const Call& call);
  // Replays the graph of the last Check, with whatever the tensors hold now.
  void CheckReplay();
  // Runs `call` directly and verifies only that nothing is written that should not be.
  stepfuse_status Try(const Call& call, std::optional<int64_t> workspace_bytes = {});
  // Expects `status`, a message that names `culprit`, a cause, and nothing written.
  void ExpectRefused(const Call& call, stepfuse_status status, const std::string& culprit);
  // Expects the last call, which was refused, to report one of `kinds` and the field with which its
  // message starts. Any kind but STEPFUSE_ERROR_OTHER will do if `kinds` is empty.
  void ExpectCause(std::initializer_list<stepfuse_error_kind> kinds = {});
  // Undoes the last call.
  void Rewind() { memory_.Rewind(); }
  // `probe` sees each call before Check runs it.
  void SetProbe(std::function<void(OpTester&, const Call&)> probe) { probe_ = std::move(probe); }

  // Reading tensors as they were before the last call, and as they are now.

  Values Before(const Tensor& view) const { return memory_.Read(view, Moment::kBefore); }
  Values After(const Tensor& view) const { return memory_.Read(view, Moment::kAfter); }
  // `count` times `fallback` for an absent tensor.
  Values BeforeOr(const Tensor& view, int64_t count, double fallback) const;
  double Before(const stepfuse_scalar& scalar) const;
  // What a sum into `gradient` starts from.
  Refs StartOfSum(const Tensor& gradient, int64_t count, bool accumulate) const;
  Bytes Bits(const Tensor& view, Moment moment = Moment::kAfter) const;
  std::vector<Bytes> Bits(const Tensors& views) const;

  // Checking outputs of the last call. An absent tensor passes.

  // For a case whose right results include NaN.
  void AllowNan() { nan_is_expected_ = true; }
  void ExpectClose(const Tensor& view, const Refs& want, double ulps = 0.5);
  // See CheckNorms. Rows run along the last dimension unless `row_width` is given.
  void ExpectCloseInNorm(const Tensor& view, const Refs& want, const Refs& rounded,
                         std::optional<int64_t> row_width = {});
  // The first, or the second if `rounded` is not empty.
  void ExpectClose(const Tensor& view, const Refs& want, const Refs& rounded);
  // Each element is within `error` of `pattern`, repeated.
  void ExpectValues(const Tensor& view, const Values& pattern, double error = 0);
  // Fails the test with a description of the last call.
  void Fail(const std::string& message);

  // A test prints only its first few failures, so that a broken kernel cannot flood the log.
  static void BeginTest();

 private:
  stepfuse_workspace_size QueryWorkspace(const Call& call) const;
  void Prepare(const Call& call, std::optional<int64_t> workspace_bytes);
  void Enqueue(const Call& call);
  stepfuse_status RunDirectly();
  void RunAsTailOfBatch();
  void RunAgain();
  void RunAndVerify();
  void ExpectNoStrayWrite(const Tensors& outputs);
  void ReportFault(const Tensor& view, const std::string& fault);
  void WithCallNamed(const std::function<void()>& work);
  std::string DescribeCall() const;

  Device& device_;
  Conditions conditions_;
  Random random_;
  Memory memory_;
  int tensor_count_ = 0;
  bool nan_is_expected_ = false;
  std::function<void(OpTester&, const Call&)> probe_;

  Call call_;
  std::optional<Workspace> workspace_;
  Stream::Work replay_;
  int failure_count_ = 0;
};

// Whether `message` holds `name` as a whole word.
bool Names(const std::string& message, const std::string& name);

}  // namespace stepfuse::test

// Expects a call to be refused, with a message that names `field`, once that field is `value`.
#define EXPECT_REFUSED(test, status, op, args, field, value) \
  [&] {                                                      \
    auto changed = (args);                                   \
    changed.field = (value);                                 \
    (test).ExpectRefused((op)(changed), status, #field);     \
  }()
#define EXPECT_INVALID(test, op, args, field, value) \
  EXPECT_REFUSED(test, STEPFUSE_INVALID_ARGUMENT, op, args, field, value)
#define EXPECT_UNSUPPORTED(test, op, args, field, value) \
  EXPECT_REFUSED(test, STEPFUSE_UNSUPPORTED, op, args, field, value)
