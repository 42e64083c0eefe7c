// Failures travel as exceptions inside the library and become statuses at the ABI (api/entry.h).
#pragma once

#include <stepfuse/core.h>

#include <sstream>
#include <stdexcept>
#include <string>

namespace stepfuse {

enum class Fault : stepfuse_error_kind {
  kOther = STEPFUSE_ERROR_OTHER,
  kMissing = STEPFUSE_ERROR_MISSING,
  kCombination = STEPFUSE_ERROR_COMBINATION,
  kDtype = STEPFUSE_ERROR_DTYPE,
  kShape = STEPFUSE_ERROR_SHAPE,
  kLayout = STEPFUSE_ERROR_LAYOUT,
  kNullData = STEPFUSE_ERROR_NULL_DATA,
  kOverlap = STEPFUSE_ERROR_OVERLAP,
  kValue = STEPFUSE_ERROR_VALUE,
  kWorkspace = STEPFUSE_ERROR_WORKSPACE,
};

// What the ABI reports of a failure, apart from its message.
struct Cause {
  stepfuse_status status = STEPFUSE_OK;
  Fault fault = Fault::kOther;
  const char* field = "";  // a string literal, since it outlives the call
};

class Error : public std::runtime_error {
 public:
  Error(Cause cause, const std::string& message) : std::runtime_error(message), cause_(cause) {}
  Cause cause() const { return cause_; }

 private:
  Cause cause_;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Cause cause, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(cause, message.str());
}

// A failure that is about no one field.
template <class... Parts>
[[noreturn]] void fail(stepfuse_status status, const Parts&... parts) {
  fail(Cause{status}, parts...);
}

// These two refuse a field, with a message of its name and then `parts`.
template <class... Parts>
[[noreturn]] void invalid(Fault fault, const char* field, const Parts&... parts) {
  fail(Cause{STEPFUSE_INVALID_ARGUMENT, fault, field}, field, parts...);
}

template <class... Parts>
[[noreturn]] void unsupported(Fault fault, const char* field, const Parts&... parts) {
  fail(Cause{STEPFUSE_UNSUPPORTED, fault, field}, field, parts...);
}

}  // namespace stepfuse
