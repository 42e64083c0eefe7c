// The functions of stepfuse/memory.h.
#include "cpu/memory.h"

#include <stepfuse/memory.h>

#include <cstddef>
#include <limits>

#include "api/entry.h"

#if STEPFUSE_WITH_CUDA
#include "cuda/memory.h"
#endif

namespace stepfuse {
namespace {

void require(const char* name, const void* pointer) {
  if (pointer == nullptr) fail(STEPFUSE_INVALID_ARGUMENT, name, " is null");
}

// A larger size is a negative one, and would wrap when an allocator rounds it up.
void check_bytes(uint64_t bytes) {
  if (bytes > std::numeric_limits<ptrdiff_t>::max()) {
    invalid(Fault::kValue, "bytes", " is ", bytes, ", expected less than 2^63");
  }
}

bool has_bytes_to_copy(const void* to, const void* from, uint64_t bytes) {
  if (bytes == 0) return false;
  check_bytes(bytes);
  require("to", to);
  require("from", from);
  return true;
}

// Calls `body` with the Memory of the context's back end, and its GPU current.
template <class Body>
stepfuse_status memory_entry(const char* function, const stepfuse_context* context, Body body) {
  return guarded(function, [&] {
    require("context", context);
#if STEPFUSE_WITH_CUDA
    if (context->device) {
      const cuda::CurrentDevice current(context->device->number());
      return body(cuda::Memory{});
    }
#endif
    body(cpu::Memory{});
  });
}

}  // namespace
}  // namespace stepfuse

stepfuse_status stepfuse_memory_allocate(const stepfuse_context* context, uint64_t bytes,
                                         void** data) {
  if (data != nullptr) *data = nullptr;
  return stepfuse::memory_entry(__func__, context, [&]<class Memory>(Memory) {
    stepfuse::require("data", static_cast<const void*>(data));
    stepfuse::check_bytes(bytes);
    if (bytes > 0) *data = Memory::allocate(bytes);
  });
}

stepfuse_status stepfuse_memory_free(const stepfuse_context* context, void* data) {
  return stepfuse::memory_entry(__func__, context, [&]<class Memory>(Memory) {
    if (data != nullptr) Memory::free(data);
  });
}

stepfuse_status stepfuse_memory_upload(const stepfuse_context* context, void* stream, void* to,
                                       const void* from, uint64_t bytes) {
  return stepfuse::memory_entry(__func__, context, [&]<class Memory>(Memory) {
    if (stepfuse::has_bytes_to_copy(to, from, bytes)) Memory::upload(stream, to, from, bytes);
  });
}

stepfuse_status stepfuse_memory_download(const stepfuse_context* context, void* stream, void* to,
                                         const void* from, uint64_t bytes) {
  return stepfuse::memory_entry(__func__, context, [&]<class Memory>(Memory) {
    if (stepfuse::has_bytes_to_copy(to, from, bytes)) Memory::download(stream, to, from, bytes);
  });
}

stepfuse_status stepfuse_stream_create(const stepfuse_context* context, void** stream) {
  if (stream != nullptr) *stream = nullptr;
  return stepfuse::memory_entry(__func__, context, [&]<class Memory>(Memory) {
    stepfuse::require("stream", static_cast<const void*>(stream));
    *stream = Memory::create_stream();
  });
}

stepfuse_status stepfuse_stream_destroy(const stepfuse_context* context, void* stream) {
  return stepfuse::memory_entry(__func__, context, [&]<class Memory>(Memory) {
    if (stream != nullptr) Memory::destroy_stream(stream);
  });
}

stepfuse_status stepfuse_stream_synchronize(const stepfuse_context* context, void* stream) {
  return stepfuse::memory_entry(__func__, context,
                                [&]<class Memory>(Memory) { Memory::synchronize_stream(stream); });
}

stepfuse_status stepfuse_device_synchronize(const stepfuse_context* context) {
  return stepfuse::memory_entry(__func__, context,
                                []<class Memory>(Memory) { Memory::synchronize_device(); });
}
