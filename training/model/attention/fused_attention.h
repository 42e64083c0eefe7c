#pragma once

#include <functional>

#include "model/attention/attention.h"
#include "model/attention/document_index.h"

namespace trainer {

// [batch, heads, seq] as cuDNN sees them. With packed documents, the batch is of those.
Shape fused_batch(const AttentionShape& shape);

// Packed, the tokens for which the backward pass keeps sums: whole tiles of them.
int64_t fused_total_tokens(const AttentionShape& shape);

// `by_token` is for packed documents, on GPUs that need not pad each one's to the longest.
Shape statistics_shape(const AttentionShape& shape, bool by_token);

struct FusedOperands {
  Heads inputs;
  DocumentIndex::Parts documents;  // given if they are packed
  Tensor out;
  Tensor statistics;  // F32: each query's log-sum-exp
  Tensor dout{};      // this and the gradients are the backward pass's
  Heads gradients{};
};

struct FusedKernel {
  size_t workspace_bytes = 0;
  std::function<void(const FusedOperands&, const stepfuse_launch&)> launch{};
};

struct FusedKernels {
  std::string description;
  Shape statistics;
  FusedKernel forward;
  FusedKernel backward;
};

// bf16 kernels for the current GPU. Throws an Error that says why if there are none.
FusedKernels build_cudnn_kernels(const AttentionRequest& request);

// Kernels that cannot be launched, with an upper bound for cuDNN's workspace on Hopper.
FusedKernels bound_cudnn_kernels(const AttentionRequest& request);

// One kernel a pass, which never writes the [seq, seq] matrices to memory.
class FusedAttention final : public Attention {
 public:
  FusedAttention(const AttentionShape& shape, FusedKernels kernels)
      : Attention(shape, kernels.description), kernels_(std::move(kernels)) {}

  [[nodiscard]] int64_t index_size() const override;
  void write_index(std::span<const int64_t> positions, std::span<int64_t> index) const override;

  Buffer forward(Executor& executor, const Heads& inputs, const Tensor& index,
                 const Tensor& out) const override;
  void backward(Executor& executor, const Heads& inputs, const Tensor& index, const Tensor& out,
                const Tensor& statistics, const Tensor& dout,
                const Heads& gradients) const override;

 private:
  [[nodiscard]] DocumentIndex::Parts documents(const Tensor& index) const;

  FusedKernels kernels_;
};

}  // namespace trainer
