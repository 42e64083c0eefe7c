// The few functions of NVIDIA's driver that the runtime lacks.
#pragma once

#include <cuda.h>

#include "cuda/shared_library.h"

namespace stepfuse::cuda {

struct Driver {
  SharedLibrary library{"libcuda.so.1", "install NVIDIA's driver"};
  STEPFUSE_IMPORT(cuCtxGetCurrent);
  STEPFUSE_IMPORT(cuCtxSetCurrent);
  STEPFUSE_IMPORT(cuTensorMapEncodeTiled);
};

inline const Driver& driver() {
  static const Driver instance;
  return instance;
}

}  // namespace stepfuse::cuda
