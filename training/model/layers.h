// The small layers that blocks and the head are made of. Activations are [tokens, width].
#pragma once

#include "device/executor.h"

namespace trainer {

// These models round a normalised value before they apply the weight.
constexpr stepfuse_norm_rounding kNormRounding = STEPFUSE_NORM_ROUND_LLAMA;

// Where a weight's gradient goes.
struct WeightGradient {
  Tensor tensor;
  bool accumulate = false;
};

void add_bias(Executor& executor, const Tensor& y, const Tensor& bias);
void bias_gradient(Executor& executor, const Tensor& dy, const WeightGradient& dbias);

// One application of RMSNorm.
class RmsNorm {
 public:
  // `amax`, if given, gets the largest magnitude in y.
  RmsNorm(Executor& executor, const Tensor& x, const Tensor& weight, double eps,
          const Tensor& amax = {});

  [[nodiscard]] const Tensor& y() const { return y_; }
  // The backward pass does not need it.
  void release_y() { y_.release(); }

  // dx = the gradient through the norm + dresidual. dx may be dy, or dresidual, which is optional.
  // The weight is given again, since a sharded store has moved it since the forward pass.
  void backward(const Tensor& weight, const Tensor& dy, const Tensor& dresidual, const Tensor& dx,
                const WeightGradient& dweight) const;

 private:
  Executor& executor_;
  Tensor x_;
  Buffer y_;
  Buffer rstd_;
};

Buffer swiglu(Executor& executor, const Tensor& gate_up);
// In place: gate_up becomes its own gradient, and dy becomes the forward pass's result.
void swiglu_backward(Executor& executor, const Tensor& gate_up, const Tensor& dy);

}  // namespace trainer
