#pragma once

#include <stepfuse.h>

#include <stdexcept>
#include <utility>

#include "common/text.h"

namespace trainer {

// A fault whose message is written for the user. Faults of the trainer itself are std::logic_error.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The system refused or failed to reach a file, which says nothing of what the file holds.
class AccessError : public Error {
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
