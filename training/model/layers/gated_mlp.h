#pragma once

#include <memory>

#include "model/linear/precision.h"

namespace trainer {

class GatedMlp {
 public:
  static constexpr int64_t kLinears = 2;

  // `dropped_from` is the level at which the backward pass computes the result again.
  GatedMlp(LinearFactory& linears, const MlpSpec& spec, Recompute dropped_from)
      : gate_(spec.gate),
        gate_up_(linears.make(spec.gate_up, Recompute::kMlp)),
        down_(linears.make(spec.down, dropped_from)) {}

  void prepare() {
    gate_up_->prepare();
    down_->prepare();
  }

  Activation& forward(RmsNorm& x, Activation* residual) {
    Activation& gate_up = gate_up_->forward(&x);
    return down_->forward(GatedActivation{gate_, &gate_up}, residual);
  }

  // Returns dx.
  Buffer backward(const Tensor& dy) {
    const Operand dgate_up = down_->backward_through_gate(dy, *gate_up_);
    return gate_up_->backward(dgate_up);
  }

 private:
  GateKind gate_;
  std::unique_ptr<Linear> gate_up_;
  std::unique_ptr<Linear> down_;
};

}  // namespace trainer
