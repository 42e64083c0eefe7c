#pragma once

#include <memory>

#include "model/layers/rotary.h"
#include "model/linear/precision.h"

namespace trainer {

// Where a micro-batch's documents lie. Neither is given unless they are packed.
struct Documents {
  Tensor positions;  // [tokens]
  Tensor offsets;
};

class SelfAttention : Immovable {
 public:
  static constexpr int64_t kLinears = 2;

  SelfAttention(LayerContext& context, LinearFactory& linears, RotaryTables& tables,
                const Attention& attention, const AttentionSpec& spec);

  void prepare() {
    qkv_projection_->prepare();
    out_projection_->prepare();
  }
  Activation& forward(RmsNorm& x, const Documents& documents, Activation* residual);
  // Returns dx.
  Buffer backward(const Tensor& dy);

 private:
  Buffer rotate();
  Heads rotated_heads();
  void attend(const Heads& heads);
  Buffer attend_again();
  Buffer attend_backward(Buffer dattended);

  LayerContext& context_;
  const Attention& attention_;
  AttentionKind kind_;
  std::unique_ptr<Linear> qkv_projection_;
  Rotary rotary_;
  std::unique_ptr<Linear> out_projection_;

  Documents documents_;
  Activation* qkv_ = nullptr;
  Activation rotated_;
  Activation attended_;
  Saved<Buffer> lse_;  // which is dropped and computed again along with attended_
};

}  // namespace trainer
