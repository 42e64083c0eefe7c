// Takes the place of cudnn_kernels.cpp in a build without cuDNN.
#include "model/attention/fused_attention.h"

namespace trainer {

FusedKernels build_cudnn_kernels(const AttentionRequest& /*request*/) {
  fail("this build has no cuDNN");
}

}  // namespace trainer
