// cuBLASLt: a handle, and the algorithm chosen for each problem that it has seen.
#pragma once

#include <cublasLt.h>

#include <array>
#include <map>
#include <memory>
#include <mutex>

#include "gemm/gemm.h"

namespace stepfuse::cuda {

class GemmLibrary {
 public:
  GemmLibrary();
  ~GemmLibrary();
  GemmLibrary(const GemmLibrary&) = delete;
  GemmLibrary& operator=(const GemmLibrary&) = delete;

  void multiply(const Gemm& gemm, void* workspace, size_t workspace_bytes, cudaStream_t stream);

 private:
  struct Plan;
  // Everything that the choice of algorithm may depend on.
  using Key = std::array<int64_t, 26>;

  std::shared_ptr<const Plan> plan_for(const Gemm& gemm, size_t workspace_bytes);

  cublasLtHandle_t handle_ = nullptr;
  std::mutex mutex_;
  std::map<Key, std::shared_ptr<const Plan>> plans_;
};

}  // namespace stepfuse::cuda
