// What stepfuse/memory.h does on the CPU. Its calls finish before they return, so it has no
// streams.
#pragma once

#include <cstddef>
#include <cstring>
#include <new>

#include "core/error.h"

namespace stepfuse::cpu {

struct Memory {
  static constexpr std::align_val_t kAlignment{256};

  static void* allocate(size_t bytes) {
    void* const data = operator new(bytes, kAlignment, std::nothrow);
    if (data == nullptr)
      fail(STEPFUSE_BACKEND_FAILURE, "the host has no room for ", bytes, " bytes");
    return std::memset(data, 0, bytes);
  }
  static void free(void* data) { operator delete(data, kAlignment); }

  static void upload(void* /*stream*/, void* to, const void* from, size_t bytes) {
    std::memmove(to, from, bytes);
  }
  static void download(void* stream, void* to, const void* from, size_t bytes) {
    upload(stream, to, from, bytes);
  }

  static void* create_stream() { return nullptr; }
  static void destroy_stream(void* /*stream*/) {}
  static void synchronize_stream(void* /*stream*/) {}
  static void synchronize_device() {}
};

}  // namespace stepfuse::cpu
