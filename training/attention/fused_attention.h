#pragma once

#include <functional>

#include "attention/attention.h"

namespace trainer {

struct FusedOperands {
  Heads inputs;
  Tensor out;
  Tensor statistics;  // [batch, heads, seq] F32: each query's log-sum-exp
  Tensor dout{};      // this and the gradients are the backward pass's
  Heads gradients{};
};

struct FusedKernel {
  size_t workspace_bytes = 0;
  std::function<void(const FusedOperands&, const stepfuse_launch&)> launch{};
};

struct FusedKernels {
  std::string description;
  FusedKernel forward;
  FusedKernel backward;
};

// bf16 kernels for the current GPU. Throws an Error that says why if there are none.
FusedKernels build_cudnn_kernels(const AttentionRequest& request);

// Kernels that cannot be launched, with an upper bound for cuDNN's workspace.
FusedKernels bound_cudnn_kernels(const AttentionRequest& request);

// One kernel a pass, which never writes the [seq, seq] matrices to memory.
class FusedAttention final : public Attention {
 public:
  FusedAttention(const AttentionShape& shape, FusedKernels kernels)
      : Attention(shape, kernels.description), kernels_(std::move(kernels)) {}

  Buffer forward(Executor& executor, const Heads& inputs, const Tensor& out) const override;
  void backward(Executor& executor, const Heads& inputs, const Tensor& out,
                const Tensor& statistics, const Tensor& dout,
                const Heads& gradients) const override;

 private:
  FusedKernels kernels_;
};

}  // namespace trainer
