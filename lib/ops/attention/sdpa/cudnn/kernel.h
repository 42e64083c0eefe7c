// cuDNN's kernel for one pass of one case.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "ops/attention/sdpa/cudnn/scratch.h"

namespace stepfuse::sdpa {

struct CudnnKernel {
  std::string description;
  bool has_statistics_by_token = false;
  bool takes_lengths = false;
  bool needs_trial = true;
  size_t workspace_bytes = 0;  // beside the CudnnScratch
  std::function<void(const CudnnScratch&, void* workspace, CUstream_st*)> execute{};

  void run(CudaCall call, const Attention& op) const;
};

// For the current GPU. It is STEPFUSE_UNSUPPORTED, with the reason, if there is none.
CudnnKernel compile_kernel(const Attention& op);

// The same, once it has passed any trial that this GPU needs.
std::unique_ptr<CudnnKernel> trusted_kernel(const cuda::Device& device,
                                            cuda::GemmLibrary& gemm_library, const Attention& op);

}  // namespace stepfuse::sdpa
