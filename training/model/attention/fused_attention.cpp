#include "model/attention/fused_attention.h"

namespace trainer {
namespace {

int64_t whole_tiles(int64_t tokens) {
  constexpr int64_t kTile = 128;
  return (tokens + kTile - 1) / kTile * kTile;
}

void enqueue(Executor& executor, const char* name, const FusedKernel& kernel,
             const FusedOperands& operands) {
  executor.enqueue(name, kernel.workspace_bytes,
                   [&](const stepfuse_launch& launch) { kernel.launch(operands, launch); });
}

}  // namespace

Shape fused_batch(const AttentionShape& shape) {
  if (!shape.documents) return {shape.batch, shape.heads, shape.seq};
  const DocumentIndex index(shape);
  return {index.capacity(), shape.heads, whole_tiles(index.longest())};
}

int64_t fused_total_tokens(const AttentionShape& shape) {
  return whole_tiles(shape.batch * shape.seq);
}

Shape statistics_shape(const AttentionShape& shape, bool by_token) {
  return by_token ? Shape{fused_total_tokens(shape), shape.heads} : fused_batch(shape);
}

FusedKernels bound_cudnn_kernels(const AttentionRequest& request) {
  constexpr size_t kBookkeepingBytes = size_t{1} << 20U;
  const AttentionShape& shape = request.shape;
  // Of head sizes for which cuDNN sizes its sums by the tokens.
  constexpr int64_t kPackedSumsMultiple = 16;
  const Shape statistics = statistics_shape(shape, shape.documents.has_value());
  const int64_t batch = fused_batch(shape).front();
  const int64_t seq = whole_tiles(fused_batch(shape).back());

  // The backward pass sums dq, and each query head's dk and dv, in at most fp32.
  size_t sums = 3 * byte_count(kF32, {batch, shape.heads, seq, shape.head_dim});
  if (shape.documents && shape.head_dim % kPackedSumsMultiple == 0) {
    // Packed, each of those sums has rows as far apart as its gradient's.
    const int64_t copies = 1 + 2 * shape.heads / shape.kv_heads;
    const int64_t width = (shape.heads + 2 * shape.kv_heads) * shape.head_dim;
    sums =
        byte_count(kF32, {copies, fused_total_tokens(shape), width}) + byte_count(kF32, statistics);
  }
  // It stores the scores' gradient when it must be deterministic.
  const size_t scores =
      request.deterministic ? byte_count(kBF16, {batch, shape.heads, seq, seq}) : 0;

  const size_t backward_bytes = kBookkeepingBytes + sums + scores;
  return {.description =
              formatted("cuDNN, with its workspace bounded at {}", byte_size_text(backward_bytes)),
          .statistics = statistics,
          .forward = {.workspace_bytes = kBookkeepingBytes},
          .backward = {.workspace_bytes = backward_bytes}};
}

int64_t FusedAttention::index_size() const {
  return shape().documents ? DocumentIndex(shape()).size() : 0;
}

void FusedAttention::write_index(std::span<const int64_t> positions,
                                 std::span<int64_t> index) const {
  if (shape().documents) DocumentIndex(shape()).write(positions, index);
}

DocumentIndex::Parts FusedAttention::documents(const Tensor& index) const {
  return shape().documents ? DocumentIndex(shape()).parts(index) : DocumentIndex::Parts();
}

Buffer FusedAttention::forward(Executor& executor, const Heads& inputs, const Tensor& index,
                               const Tensor& out) const {
  Buffer statistics = executor.arena().allocate(kF32, kernels_.statistics);
  enqueue(executor, "attention_forward", kernels_.forward,
          {inputs, documents(index), out, statistics});
  return statistics;
}

void FusedAttention::backward(Executor& executor, const Heads& inputs, const Tensor& index,
                              const Tensor& out, const Tensor& statistics, const Tensor& dout,
                              const Heads& gradients) const {
  enqueue(executor, "attention_backward", kernels_.backward,
          {inputs, documents(index), out, statistics, dout, gradients});
}

}  // namespace trainer
