#pragma once

#include "model/linear/linear.h"
#include "parameters/quantized_matrix.h"

namespace trainer {

// Whether a rowwise operand's columns are evened out first. docs/int8.md says when that pays.
enum class Balance : uint8_t { kOff, kOn };

// Makes INT8 operands, of a matrix or straight from the layer that would have written it.
class Int8Quantizer {
 public:
  Int8Quantizer(Executor& executor, Balance balance) : executor_(executor), balance_(balance) {}

  [[nodiscard]] Operand of(const Tensor& matrix, Layouts layouts) const;
  [[nodiscard]] Operand of_norm(RmsNorm& norm, Layouts layouts) const;
  [[nodiscard]] Operand of_swiglu(const Tensor& gate_up) const;
  // Also writes SwiGLU's result to `y`, if that has a columnwise layout.
  [[nodiscard]] Operand of_swiglu_gradient(const Tensor& gate_up, const Tensor& dy, Layouts layouts,
                                           const Operand& y = {}) const;

  [[nodiscard]] Operand allocate(const Shape& shape, Layouts layouts) const;
  // Fills the layouts that `result` has.
  void write(const Tensor& matrix, const Operand& result) const;

 private:
  Executor& executor_;
  Balance balance_;
};

}  // namespace trainer
