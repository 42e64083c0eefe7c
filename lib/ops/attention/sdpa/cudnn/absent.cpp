// Takes the place of graph.cpp in a build without cuDNN's headers.
#include "core/error.h"
#include "ops/attention/sdpa/cudnn/kernel.h"

namespace stepfuse::sdpa {

CudnnKernel compile_kernel(const Attention& /*op*/) {
  fail(STEPFUSE_UNSUPPORTED, "this build has no cuDNN");
}

}  // namespace stepfuse::sdpa
