// A back end made ready for tests: a context, a stream and a pool of memory.
#pragma once

#include <stepfuse.h>

#include <map>
#include <ostream>

#include "support/stream.h"

namespace stepfuse::test {

enum class Backend { kCpu, kCuda, kCudaPortable };

const char* NameOf(Backend backend);
void PrintTo(Backend backend, std::ostream* out);

// Memory that goes back to its pool when the last owner lets go. It must not outlive its Device.
using Block = std::shared_ptr<std::byte>;

// For one thread at a time.
class Device {
 public:
  // The process's one Device for `backend`. Throws std::runtime_error where it cannot be made.
  static Device& Shared(Backend backend);

  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  // The same context with a stream and a pool of its own, for another thread.
  Device Sibling() const { return {backend_, context_}; }

  Backend backend() const { return backend_; }
  stepfuse_backend abi_backend() const;
  Stream& stream() { return *stream_; }
  // A launch on this context and stream, with no workspace.
  stepfuse_launch Launch();

  // Aligned to 256 bytes.
  Block Allocate(int64_t bytes);

 private:
  Device(Backend backend, std::shared_ptr<stepfuse_context> context);

  Backend backend_;
  std::shared_ptr<stepfuse_context> context_;
  std::unique_ptr<Stream> stream_;
  std::multimap<int64_t, std::byte*> idle_blocks_;  // by size
};

}  // namespace stepfuse::test
