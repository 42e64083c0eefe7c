#pragma once

#include "model/context.h"

namespace trainer {

class Embedding : Immovable {
 public:
  // The lookup gives the row of `padding_token` no gradient.
  Embedding(LayerContext& context, const ParameterStack& table, int64_t padding_token);

  Activation& forward(const Tensor& ids);
  // `after_head` adds to the gradient that a tied head has begun.
  void backward(const Tensor& dy, bool after_head) const;

 private:
  LayerContext& context_;
  Weight table_;
  int64_t padding_token_;
  Tensor ids_;
  Activation y_;
};

}  // namespace trainer
