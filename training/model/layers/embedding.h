#pragma once

#include "model/context.h"
#include "model/spec.h"

namespace trainer {

class Embedding : Immovable {
 public:
  Embedding(LayerContext& context, const EmbeddingSpec& spec);

  Activation& forward(const Tensor& ids);
  // `after_head` adds to the gradient that a tied head has begun. This may overwrite dy.
  void backward(const Tensor& dy, bool after_head) const;

 private:
  void scale_in_place(const Tensor& rows) const;

  LayerContext& context_;
  Weight table_;
  int64_t padding_token_;
  double scale_;
  Tensor ids_;
  Activation y_;
};

}  // namespace trainer
