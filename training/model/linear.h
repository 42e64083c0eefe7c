// One of a block's linear layers, and its three GEMMs. Activations are [tokens, width].
#pragma once

#include "model/factor.h"
#include "model/layers.h"

namespace trainer {

// Of the tokens in a micro-batch, and of every layer's width.
inline constexpr int64_t kFp8Multiple = 16;

class Linear {
 public:
  // F32 words for a layer's three FP8 scales. On 16 bytes, a product need not copy them.
  static constexpr int64_t kScaleStride = 4;
  static constexpr int64_t kScaleWords = 3 * kScaleStride;

  // The GEMMs are in FP8 if `scales` is given.
  Linear(Executor& executor, const Tensor& weight, const Tensor& scales);

  [[nodiscard]] const FactorMaker& inputs() const { return inputs_; }
  [[nodiscard]] const FactorMaker& gradients() const { return gradients_; }

  // x weight^T + residual, in one GEMM. The residual is optional. x is left with only what its
  // weight gradient needs. With FP8, `kept_weight` may ask for the same of the weight.
  [[nodiscard]] Buffer forward(Factor& x, const Tensor& residual, Factor* kept_weight) const;
  // `kept_weight` is the forward pass's, or empty.
  [[nodiscard]] Buffer input_gradient(const Factor& dy, Factor kept_weight) const;
  void weight_gradient(const Factor& dy, const Factor& x, const WeightGradient& dweight) const;

 private:
  // out = a b^T + addend.
  void multiply(const Factor::Operand& a, const Factor::Operand& b, const Tensor& out,
                const Tensor& addend, bool fast_sums) const;

  Executor& executor_;
  Tensor weight_;
  FactorMaker inputs_;
  FactorMaker weights_;
  FactorMaker gradients_;
};

}  // namespace trainer
