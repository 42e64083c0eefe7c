#pragma once

#include "model/attention/attention.h"

namespace trainer {

// Made of the library's matmul and softmax, so it runs on any back end and in any dtype. It holds
// a layer's whole [seq, seq] matrices while it runs, and keeps none of them.
class PlainAttention final : public Attention {
 public:
  PlainAttention(const AttentionShape& shape, std::string description)
      : Attention(shape, std::move(description)) {}

  [[nodiscard]] int64_t index_size() const override;
  void write_index(std::span<const int64_t> positions, std::span<int64_t> index) const override;

  Buffer forward(Executor& executor, const Heads& inputs, const Tensor& index,
                 const Tensor& out) const override;
  void backward(Executor& executor, const Heads& inputs, const Tensor& index, const Tensor& out,
                const Tensor& statistics, const Tensor& dout,
                const Heads& gradients) const override;

 private:
  [[nodiscard]] Tensor grouped(const Tensor& heads) const;
  Buffer document_mask(Executor& executor, const Tensor& index, DType dtype) const;
  Buffer probabilities(Executor& executor, const Heads& inputs, const Tensor& index) const;
  void sum_over_group(Executor& executor, const Tensor& scores, const Tensor& query_side,
                      const Tensor& kv_gradient) const;
};

}  // namespace trainer
