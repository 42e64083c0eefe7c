#include "api/entry.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <new>

namespace stepfuse {
namespace {

// A fixed buffer, so that reporting a failure cannot itself fail.
thread_local std::array<char, 1024> last_error{};
thread_local Cause last_cause;

// Any real struct is far smaller; a larger size is an uninitialised field.
constexpr uint64_t kMaxStructSize = 65536;

stepfuse_status record(Cause cause, const char* function, const char* message) {
  std::snprintf(last_error.data(), last_error.size(), "%s: %s", function, message);
  last_cause = cause;
  return cause.status;
}

void check_struct_size(const char* name, uint64_t size) {
  if (size == 0 || size % sizeof(uint64_t) != 0 || size > kMaxStructSize) {
    fail(Cause{STEPFUSE_INVALID_ARGUMENT, Fault::kValue, "struct_size"}, name, " has struct_size ",
         size, ", expected the struct's sizeof, as its _init function sets it");
  }
}

}  // namespace

stepfuse_status report_exception(const char* function) noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(error.cause(), function, error.what());
  } catch (const std::bad_alloc&) {
    return record({STEPFUSE_BACKEND_FAILURE}, function, "the host is out of memory");
  } catch (const std::exception& error) {
    return record({STEPFUSE_BACKEND_FAILURE}, function, error.what());
  } catch (...) {
    return record({STEPFUSE_BACKEND_FAILURE}, function, "unknown failure");
  }
}

void read_struct(const char* name, const void* given, void* known, size_t known_size) {
  if (given == nullptr) fail(STEPFUSE_INVALID_ARGUMENT, name, " is null");
  uint64_t size = 0;
  std::memcpy(&size, given, sizeof size);
  check_struct_size(name, size);
  const auto* bytes = static_cast<const unsigned char*>(given);
  for (size_t i = known_size; i < size; ++i) {
    if (bytes[i] != 0) {
      fail(STEPFUSE_UNSUPPORTED, name, " has struct_size ", size, " and sets byte ", i,
           ", beyond the ", known_size, " bytes that this version of the library knows");
    }
  }
  std::memcpy(known, given, std::min<size_t>(size, known_size));
}

void init_struct(void* given, size_t given_size, const void* defaults, size_t known_size) {
  if (given == nullptr) fail(STEPFUSE_INVALID_ARGUMENT, "the struct is null");
  const uint64_t size = given_size;
  check_struct_size("the struct", size);
  std::memset(given, 0, given_size);
  std::memcpy(given, defaults, std::min(given_size, known_size));
  std::memcpy(given, &size, sizeof size);
}

Backend read_backend(stepfuse_backend backend) {
  return static_cast<Backend>(
      integer("backend", backend, STEPFUSE_BACKEND_CPU, STEPFUSE_BACKEND_CUDA));
}

stepfuse_launch read_launch(const stepfuse_launch* launch) {
  const stepfuse_launch known = read_struct("launch", launch, stepfuse_launch{});
  if (known.context == nullptr) fail(STEPFUSE_INVALID_ARGUMENT, "launch has a null context");
  if (known.workspace == nullptr && known.workspace_bytes > 0) {
    fail(Cause{STEPFUSE_INVALID_ARGUMENT, Fault::kWorkspace}, "launch has a null workspace of ",
         known.workspace_bytes, " bytes");
  }
  return known;
}

stepfuse_workspace_size with_alignment_room(WorkspaceSize size) {
  const auto with_room = [](size_t bytes) { return bytes > 0 ? bytes + Workspace::kAlignment : 0; };
  return {with_room(size.least), with_room(size.preferred)};
}

Workspace open_workspace(const stepfuse_launch& launch, WorkspaceSize needed) {
  const uint64_t least = with_alignment_room(needed).least_bytes;
  if (launch.workspace_bytes < least) {
    fail(Cause{STEPFUSE_WORKSPACE_TOO_SMALL, Fault::kWorkspace}, "the workspace has ",
         launch.workspace_bytes, " bytes, expected at least ", least);
  }
  if (launch.workspace_bytes <= Workspace::kAlignment) return {};
  // The whole of the room is given up whatever the pointer, so that plans depend on the size alone.
  const size_t skipped = -reinterpret_cast<uintptr_t>(launch.workspace) % Workspace::kAlignment;
  const size_t usable = launch.workspace_bytes / Workspace::kAlignment - 1;
  return {static_cast<char*>(launch.workspace) + skipped, usable * Workspace::kAlignment};
}

}  // namespace stepfuse

const char* stepfuse_last_error() { return stepfuse::last_error.data(); }

stepfuse_error_kind stepfuse_last_error_kind() {
  return static_cast<stepfuse_error_kind>(stepfuse::last_cause.fault);
}

const char* stepfuse_last_error_field() { return stepfuse::last_cause.field; }
