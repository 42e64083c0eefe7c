#pragma once

#include "model/layers/gated_mlp.h"
#include "model/layers/residual.h"
#include "model/layers/self_attention.h"

namespace trainer {

// One transformer block.
class Block : Immovable {
 public:
  static constexpr int64_t kLinears = SelfAttention::kLinears + GatedMlp::kLinears;

  Block(LayerContext& context, LinearFactory& linears, RotaryTables& tables,
        const Attention& attention, const BlockSpec& spec)
      : attention_norm_(context, spec.attention_norm),
        attention_(context, linears, tables, attention, spec.attention),
        attention_residual_(context, spec.attention_post_norm, Recompute::kNorms),
        mlp_norm_(context, spec.mlp_norm),
        // With no post-norm, the MLP's result is the next block's input.
        mlp_(linears, spec.mlp, spec.mlp_post_norm.exists() ? Recompute::kAll : kAlwaysKept),
        mlp_residual_(context, spec.mlp_post_norm, kAlwaysKept) {}

  void prepare() {
    attention_.prepare();
    mlp_.prepare();
  }

  // h = x + attention(norm(x))
  // y = h + mlp(norm(h))
  Activation& forward(Activation& x, const Documents& documents) {
    Activation& h = attention_residual_.forward(x, [&](Activation* addend) -> Activation& {
      return attention_.forward(attention_norm_.of(x), documents, addend);
    });
    return mlp_residual_.forward(h, [&](Activation* addend) -> Activation& {
      return mlp_.forward(mlp_norm_.of(h), addend);
    });
  }

  // Turns `dresidual` from dy into dh, and then into dx.
  void backward(const Tensor& dresidual) {
    mlp_norm_.backward(mlp_.backward(mlp_residual_.backward(dresidual)), dresidual,
                       /*dx=*/dresidual);
    attention_norm_.backward(attention_.backward(attention_residual_.backward(dresidual)),
                             dresidual, /*dx=*/dresidual);
  }

 private:
  RmsNorm attention_norm_;
  SelfAttention attention_;
  Residual attention_residual_;
  RmsNorm mlp_norm_;
  GatedMlp mlp_;
  Residual mlp_residual_;
};

}  // namespace trainer
