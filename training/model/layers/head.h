#pragma once

#include <optional>

#include "model/layers/norm.h"

namespace trainer {

// What a micro-batch should predict, and where its loss goes.
struct Targets {
  Tensor ids;  // [tokens], with -100 where there is nothing to learn
  // If some may be ignored, how many are not. The loss then does no work on the others.
  std::optional<int64_t> kept;
  int64_t denominator = 0;  // of the loss: the targets that count in the whole step
  Tensor loss;              // out, one F32
};

// loss = cross_entropy(norm(x) projection^T, targets). The logits exist only a piece at a time, in
// the workspace, so the loss and its gradients come from one call.
class Head {
 public:
  // `workspace_share` is as Executor::workspace_bytes takes it.
  Head(LayerContext& context, const NormSpec& norm, const ParameterStack& projection,
       double workspace_share, bool int8_gradient);

  void forward(Activation& x, const Targets& targets);
  // Returns dx.
  Buffer forward_backward(Activation& x, const Targets& targets);

 private:
  void run_loss(const Tensor& normalized, const Targets& targets, const Tensor& dnormalized) const;

  LayerContext& context_;
  RmsNorm norm_;
  Weight projection_;
  double workspace_share_;
  bool int8_gradient_;  // of the projection
};

}  // namespace trainer
