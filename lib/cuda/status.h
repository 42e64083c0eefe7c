#pragma once

#include <cuda_runtime_api.h>

#include "core/error.h"

namespace stepfuse::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the failure is not reported again by the next call
  fail(STEPFUSE_BACKEND_FAILURE, "CUDA failed while ", action, ": ", cudaGetErrorString(status));
}

}  // namespace stepfuse::cuda
