// A linear layer whose weight is frozen, with an adapter for each target that it holds. The
// library's LoRA operators do the arithmetic. A subclass says how the weight is kept.
#pragma once

#include "model/linear/linear.h"

namespace trainer {

class LoraLinear : public Linear {
 public:
  LoraLinear(const Setup& setup, DType projected_dtype);

  Buffer backward(const Tensor& dy) final;
  Buffer backward(const Operand& dy) final;
  Operand backward_through_gate(const Tensor& dy, const Linear& source) final;

 protected:
  // An operator's arguments, with the fields that are alike for both kinds of weight.
  template <class Args>
  [[nodiscard]] Args forward_args(const Tensor& residual, const Tensor& y) {
    Args args = adapter_args<Args>();
    args.bias = bias_.value();
    args.addend = residual;
    args.y = y;
    return args;
  }

  template <class Args>
  [[nodiscard]] Args backward_args(const Tensor& dx) {
    Args args = adapter_args<Args>();
    args.dx = dx;
    args.da = a_.gradient().tensor;
    args.db = b_.gradient().tensor;
    args.accumulate = a_.gradient().accumulate;
    return args;
  }

  [[nodiscard]] const LinearSpec& spec() const { return spec_; }

  virtual void write_output(const OperandLayout& x, const Tensor& residual, const Tensor& y) = 0;
  // x is not given if there is no adapter.
  virtual void write_gradients(const OperandLayout& dy, const OperandLayout& x,
                               const Tensor& dx) = 0;
  // Unless a subclass fuses them, this runs SwiGLU's backward pass and then makes an operand.
  [[nodiscard]] virtual Operand swiglu_gradient(Buffer gate_up, const Tensor& dy) const;

 private:
  template <class Args>
  [[nodiscard]] Args adapter_args() {
    auto args = default_args<Args>();
    args.a = a_.exists() ? a_.value() : Tensor(nullptr, kF32, {0, spec_.inputs()});
    args.b = b_.exists() ? b_.value() : Tensor(nullptr, kF32, {0, 0});
    args.projected = projected_.get();
    args.scaling = spec_.adapters.scaling;
    args.second_start = spec_.start_of(1);
    args.third_start = spec_.start_of(2);
    args.unadapted = spec_.adapters.unadapted;
    return args;
  }

  Buffer output(const Tensor& residual, bool repeating) final;
  [[nodiscard]] Operand unfused_gated_gradient(Buffer gate_up, const Tensor& dy) const;

  LinearSpec spec_;
  DType projected_dtype_;
  Weight bias_;
  Weight a_;
  Weight b_;
  Saved<Operand> x_;
  Saved<Buffer> projected_;  // x A^T, which is dropped and computed again along with y
};

}  // namespace trainer
