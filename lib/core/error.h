// Failures travel as exceptions inside the library and become statuses at the ABI (entry.h).
#pragma once

#include <stepfuse/core.h>

#include <sstream>
#include <stdexcept>
#include <string>

namespace stepfuse {

class Error : public std::runtime_error {
 public:
  Error(stepfuse_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  stepfuse_status status() const { return status_; }

 private:
  stepfuse_status status_;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(stepfuse_status status, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(status, message.str());
}

template <class... Parts>
[[noreturn]] void invalid(const Parts&... parts) {
  fail(STEPFUSE_INVALID_ARGUMENT, parts...);
}

template <class... Parts>
[[noreturn]] void unsupported(const Parts&... parts) {
  fail(STEPFUSE_UNSUPPORTED, parts...);
}

}  // namespace stepfuse
