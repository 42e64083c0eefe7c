#include "model/attention/attention.h"

#include "model/attention/choice.h"
#include "model/attention/plain_attention.h"

namespace trainer {
namespace {

std::unique_ptr<Attention> choose(const AttentionRequest& request,
                                  const std::function<FusedKernels()>& make_kernels) {
  if (request.backend == STEPFUSE_BACKEND_CPU) {
    return std::make_unique<PlainAttention>(request.shape, "plain");
  }
  if (request.dtype == kF32) {
    return std::make_unique<PlainAttention>(request.shape, "plain (cuDNN has no fp32 attention)");
  }
  return fused_or_plain(request.shape, make_kernels);
}

}  // namespace

Tensor AttentionShape::split_heads(const Tensor& rows) const {
  return rows.unflatten(1, {rows.shape[1] / head_dim, head_dim}).unflatten(0, {batch, seq});
}

Heads AttentionShape::unpack(const Tensor& qkv) const {
  const Tensor all = split_heads(qkv);
  return {.q = all.slice(2, 0, heads),
          .k = all.slice(2, heads, kv_heads),
          .v = all.slice(2, heads + kv_heads, kv_heads)};
}

std::unique_ptr<Attention> make_attention(const AttentionRequest& request, Device& device) {
  return choose(request, [&] { return trusted_kernels(request, device, build_cudnn_kernels); });
}

std::unique_ptr<Attention> make_dry_attention(const AttentionRequest& request) {
  return choose(request, [&] {
    if (request.deterministic && request.shape.documents) {
      fail("few GPUs and versions of cuDNN take packed documents with --deterministic");
    }
    return bound_cudnn_kernels(request);
  });
}

}  // namespace trainer
