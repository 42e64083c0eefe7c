#include "attention/fused_attention.h"

namespace trainer {
namespace {

void enqueue(Executor& executor, const char* name, const FusedKernel& kernel,
             const FusedOperands& operands) {
  executor.enqueue(name, kernel.workspace_bytes,
                   [&](const stepfuse_launch& launch) { kernel.launch(operands, launch); });
}

}  // namespace

FusedKernels bound_cudnn_kernels(const AttentionRequest& request) {
  constexpr size_t kBookkeepingBytes = size_t{1} << 20U;
  constexpr int64_t kTile = 128;
  const AttentionShape& shape = request.shape;
  const int64_t seq = (shape.seq + kTile - 1) / kTile * kTile;

  // The backward pass sums dq, and each query head's dk and dv, in at most fp32.
  const size_t sums = 3 * byte_count(kF32, {shape.batch, shape.heads, seq, shape.head_dim});
  // It stores the scores' gradient when it must be deterministic.
  const size_t scores =
      request.deterministic ? byte_count(kBF16, {shape.batch, shape.heads, seq, seq}) : 0;

  const size_t backward_bytes = kBookkeepingBytes + sums + scores;
  return {.description =
              formatted("cuDNN, with its workspace bounded at {}", byte_size_text(backward_bytes)),
          .forward = {.workspace_bytes = kBookkeepingBytes},
          .backward = {.workspace_bytes = backward_bytes}};
}

Buffer FusedAttention::forward(Executor& executor, const Heads& inputs, const Tensor& out) const {
  Buffer statistics = executor.arena().allocate(kF32, {shape().batch, shape().heads, shape().seq});
  enqueue(executor, "attention_forward", kernels_.forward, {inputs, out, statistics});
  return statistics;
}

void FusedAttention::backward(Executor& executor, const Heads& inputs, const Tensor& out,
                              const Tensor& statistics, const Tensor& dout,
                              const Heads& gradients) const {
  enqueue(executor, "attention_backward", kernels_.backward,
          {inputs, out, statistics, dout, gradients});
}

}  // namespace trainer
