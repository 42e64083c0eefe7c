// Where an operator runs. Each operator overloads run() on the two kinds of call, so code that is
// only a sequence of steps is written once, as a template on the call.
#pragma once

#include <stepfuse/core.h>

#include "core/workspace.h"

struct CUstream_st;

namespace stepfuse {

enum class Backend : stepfuse_backend {
  kCpu = STEPFUSE_BACKEND_CPU,
  kCuda = STEPFUSE_BACKEND_CUDA,
};

namespace cuda {
class Device;
class GemmLibrary;
}  // namespace cuda

struct CpuCall {
  static constexpr Backend kBackend = Backend::kCpu;
  Workspace workspace;
};

struct CudaCall {
  static constexpr Backend kBackend = Backend::kCuda;
  const cuda::Device& device;
  cuda::GemmLibrary& gemm_library;
  CUstream_st* stream;
  Workspace workspace;
};

}  // namespace stepfuse
