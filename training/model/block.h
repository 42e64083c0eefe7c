#pragma once

#include "model/layers/gated_mlp.h"
#include "model/layers/self_attention.h"

namespace trainer {

// One transformer block.
class Block : Immovable {
 public:
  static constexpr int64_t kLinears = SelfAttention::kLinears + GatedMlp::kLinears;

  Block(LayerContext& context, LinearFactory& linears, const RotaryTables& tables,
        const Attention& attention, const BlockSpec& spec)
      : attention_norm_(context, spec.attention_norm),
        attention_(context, linears, tables, attention, spec.attention),
        mlp_norm_(context, spec.mlp_norm),
        mlp_(linears, spec.mlp) {}

  void prepare() {
    attention_.prepare();
    mlp_.prepare();
  }

  // h = x + attention(norm(x))
  // y = h + mlp(norm(h))
  Activation& forward(Activation& x, const Documents& documents) {
    Activation& h = attention_.forward(attention_norm_.of(x), documents, /*residual=*/x);
    return mlp_.forward(mlp_norm_.of(h), /*residual=*/h);
  }

  // Turns `dresidual` from dy into dh, and then into dx.
  void backward(const Tensor& dresidual) {
    mlp_norm_.backward(mlp_.backward(dresidual), dresidual, /*dx=*/dresidual);
    attention_norm_.backward(attention_.backward(dresidual), dresidual, /*dx=*/dresidual);
  }

 private:
  RmsNorm attention_norm_;
  SelfAttention attention_;
  RmsNorm mlp_norm_;
  GatedMlp mlp_;
};

}  // namespace trainer
