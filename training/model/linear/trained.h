// A linear layer whose weight is trained. It runs three GEMMs:
//
//   y = x weight^T + bias + residual      dx = dy weight      dweight = dy^T x
//
// This class orders them and saves their operands. A subclass is a precision.
#pragma once

#include "model/linear/linear.h"

namespace trainer {

class TrainedLinear : public Linear {
 public:
  explicit TrainedLinear(const Setup& setup);

  Buffer backward(const Tensor& dy) final;
  Buffer backward(const Operand& dy) final;
  Operand backward_through_gate(const Tensor& dy, const Linear& source) final;

 protected:
  enum class Gemm : uint8_t { kForward, kInputGradient, kWeightGradient };

  struct GatedGradients {
    Operand dgate_up;
    Operand y;  // columnwise
  };

  // out = a b^T + addend
  virtual void multiply(Gemm gemm, const OperandLayout& a, const OperandLayout& b,
                        const Tensor& addend, const Tensor& out) const = 0;
  // Unless a subclass fuses them, this multiplies and then adds the bias.
  virtual void write_output(const OperandLayout& x, const OperandLayout& weight, const Tensor& bias,
                            const Tensor& residual, const Tensor& y) const;
  // Unless a subclass fuses them, this runs SwiGLU's backward pass and then makes operands.
  [[nodiscard]] virtual GatedGradients swiglu_gradients(Buffer gate_up, Buffer dy,
                                                        const Linear& source) const;

  // Unless a subclass has operators for them, these are calls of multiply().
  virtual void write_input_gradient(const Operand& dy, const Tensor& dx);
  virtual void weight_gradient(const Operand& dy, const Operand& x);
  [[nodiscard]] const Weight& weight() const { return weight_; }

 private:
  Buffer output(const Tensor& residual, bool repeating) final;
  Buffer input_gradient(const Operand& dy);
  [[nodiscard]] GatedGradients unfused_gated_gradients(Buffer gate_up, Buffer dy,
                                                       const Linear& source) const;
  void bias_gradient(const Tensor& dy);

  Weight weight_;
  Weight bias_;
  Saved<Operand> x_columnwise_;
  Saved<Operand> weight_columnwise_;
};

}  // namespace trainer
