#pragma once

#include <stepfuse.h>

#include <stdexcept>
#include <utility>

#include "common/text.h"

namespace trainer {

// An error whose message is written for the user. Bugs in the trainer throw std::logic_error.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;

  template <class First, class... Rest>
  Error(fmt::format_string<First, Rest...> pattern, First&& first, Rest&&... rest)
      : runtime_error(formatted(pattern, std::forward<First>(first), std::forward<Rest>(rest)...)) {
  }
};

// A file could not be read or written, as for lack of permission. Its contents may be intact.
class AccessError : public Error {
 public:
  using Error::Error;
};

// A mistake in the flags, for which the exit status is 2.
class UsageError : public Error {
 public:
  using Error::Error;
};

template <class... Arguments>
[[noreturn]] void fail(fmt::format_string<Arguments...> pattern, Arguments&&... arguments) {
  throw Error(formatted(pattern, std::forward<Arguments>(arguments)...));
}

inline void check(stepfuse_status status) {
  if (status != STEPFUSE_OK) fail("{} ({})", stepfuse_last_error(), stepfuse_status_name(status));
}

}  // namespace trainer
