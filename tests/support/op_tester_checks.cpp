// The part of OpTester that checks results and reports failures.
#include <gtest/gtest.h>

#include <atomic>
#include <cctype>

#include "support/op_tester.h"

namespace stepfuse::test {
namespace {

constexpr int kMostFailuresOfACase = 3;
constexpr int kMostFailuresOfATest = 6;

std::atomic<int> failures_of_test = 0;

bool IsWordCharacter(char c) { return std::isalnum(static_cast<unsigned char>(c)) || c == '_'; }

}  // namespace

bool Names(const std::string& message, const std::string& name) {
  for (size_t at = message.find(name); at != std::string::npos; at = message.find(name, at + 1)) {
    const bool starts_word = at == 0 || !IsWordCharacter(message[at - 1]);
    if (starts_word && !IsWordCharacter(message[at + name.size()])) return true;
  }
  return false;
}

void OpTester::BeginTest() { failures_of_test = 0; }

std::string OpTester::DescribeCall() const {
  if (!workspace_) return Describe(conditions_);
  const auto [least, preferred] = QueryWorkspace(call_);
  return Describe(call_) + " (" + Describe(conditions_) + ", workspace " +
         std::to_string(workspace_->bytes()) + " of " + std::to_string(least) + " to " +
         std::to_string(preferred) + ")";
}

void OpTester::Fail(const std::string& message) {
  if (++failure_count_ > kMostFailuresOfACase) return;
  const int count = ++failures_of_test;
  if (count > kMostFailuresOfATest) return;
  ADD_FAILURE() << DescribeCall() << "\n  " << message
                << (count == kMostFailuresOfATest ? "\nAny further failures are not shown." : "");
}

void OpTester::ReportFault(const Tensor& view, const std::string& fault) {
  if (fault.empty()) return;
  std::string name = "a tensor";
  for (const Field& field : call_.GivenFields()) {
    if (call_.TensorOf(field).data == view.data) name = field.name;
  }
  Fail(name + fault);
}

void OpTester::ExpectNoStrayWrite(const Tensors& outputs) {
  if (!workspace_->GuardsAreIntact()) Fail("a guard of the workspace was written");
  const std::byte* const stray = memory_.FindStrayWrite(outputs);
  if (stray == nullptr) return;
  for (const Field& field : call_.GivenFields()) {
    const Tensor view = call_.TensorOf(field);
    if (!memory_.InSameBuffer(stray, view.data)) continue;
    return Fail("stray write at byte " + std::to_string(stray - AddressOf(view)) + " of " +
                field.name + ", which spans " + std::to_string(SpanBytes(view)));
  }
  Fail("stray write to a tensor that the call was not given");
}

void OpTester::ExpectClose(const Tensor& view, const Refs& want, double ulps) {
  if (!IsGiven(view)) return;
  const Values got = After(view);
  ReportFault(view, CheckElements(view, got, want, {ulps, nan_is_expected_}));
  if (!nan_is_expected_) return;
  for (size_t i = 0; i < got.size(); ++i) {
    if (std::isnan(want[i].value) && memory_.IsUnwritten(view, i)) {
      return ReportFault(view, DescribeIndex(view, i) + " should be NaN but was never written");
    }
  }
}

void OpTester::ExpectCloseInNorm(const Tensor& view, const Refs& want, const Refs& rounded,
                                 std::optional<int64_t> row_width) {
  if (!IsGiven(view)) return;
  ReportFault(view,
              CheckNorms(view, After(view), want, rounded, row_width ? *row_width : Width(view),
                         {.nan_is_expected = nan_is_expected_}));
}

void OpTester::ExpectClose(const Tensor& view, const Refs& want, const Refs& rounded) {
  if (rounded.empty()) {
    ExpectClose(view, want);
  } else {
    ExpectCloseInNorm(view, want, rounded);
  }
}

void OpTester::ExpectValues(const Tensor& view, const Values& pattern, double error) {
  Refs want(Count(view));
  for (size_t i = 0; i < want.size(); ++i) {
    want[i] = {pattern[i % pattern.size()], error / kRelativeError};
  }
  ExpectClose(view, want, 0);
}

}  // namespace stepfuse::test
