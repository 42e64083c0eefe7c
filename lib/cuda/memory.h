// What stepfuse/memory.h does on the current GPU. Free of CUDA's headers, like device.h.
#pragma once

#include <cstddef>

namespace stepfuse::cuda {

struct Memory {
  static void* allocate(size_t bytes);
  static void free(void* data);

  static void upload(void* stream, void* to, const void* from, size_t bytes);
  static void download(void* stream, void* to, const void* from, size_t bytes);

  static void* create_stream();
  static void destroy_stream(void* stream);
  static void synchronize_stream(void* stream);
  static void synchronize_device();
};

}  // namespace stepfuse::cuda
