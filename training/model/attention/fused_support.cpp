#include "model/attention/fused_support.h"

#include "model/attention/fused_attention.h"

namespace trainer {
namespace {

void check_deterministic_packing(const CudnnStack& stack) {
  // Earlier ones store the scores' gradient, and can ask for hundreds of GiB for it.
  constexpr size_t kFirstCudnn = 92500;
  constexpr size_t kFirstFrontend = 12700;
  if (has_ampere_kernels(stack.capability)) {
    fail("cuDNN cannot take packed documents with --deterministic at compute capability {}",
         stack.capability);
  }
  if (stack.capability == kHopper &&
      (stack.cudnn < kFirstCudnn || stack.frontend < kFirstFrontend)) {
    fail(
        "packed documents with --deterministic need cuDNN 9.25 and a build with cuDNN frontend "
        "1.27; these are {} and {}",
        version_text(stack.cudnn), version_text(stack.frontend));
  }
}

}  // namespace

std::string version_text(size_t version) {
  return formatted("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

void check_supported(const AttentionRequest& request, const CudnnStack& stack) {
  constexpr size_t kFirstToPackOnAmpere = 91801;
  constexpr int64_t kMostDocuments = 65535;  // a grid dimension
  // The frontend accepts this, Transformer Engine does not, and no one trial could settle it.
  if (request.deterministic && stack.capability == 12) {
    fail("cuDNN's attention is not known to be deterministic at compute capability 12");
  }
  if (!request.shape.documents) return;
  if (request.deterministic) check_deterministic_packing(stack);
  if (has_ampere_kernels(stack.capability) && stack.cudnn < kFirstToPackOnAmpere) {
    fail("packed documents need cuDNN 9.18.1 at compute capability {}; this is {}",
         stack.capability, version_text(stack.cudnn));
  }
  if (fused_batch(request.shape).front() > kMostDocuments) {
    fail("cuDNN takes at most {} documents in a micro-batch", kMostDocuments);
  }
}

void check_workspace(const AttentionRequest& request, size_t backward_bytes) {
  const AttentionShape& shape = request.shape;
  if (!request.deterministic || !shape.documents) return;
  const size_t usual = bound_cudnn_kernels({.shape = shape}).backward.workspace_bytes;
  // Plain attention holds the scores and their gradient.
  const size_t scores = byte_count(kBF16, {shape.batch, shape.heads, shape.seq, shape.seq});
  if (backward_bytes > usual + 2 * scores) {
    fail("cuDNN asks for {} for packed documents with --deterministic",
         byte_size_text(backward_bytes));
  }
}

}  // namespace trainer
