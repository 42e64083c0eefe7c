// The matrices that a block's GEMMs read, as they are or in FP8.
#pragma once

#include "device/executor.h"

namespace trainer {

// FP8 tensor cores sum only along rows, so a sum along columns needs a transposed copy.
enum class Copies : uint8_t { kByRow, kByColumn, kBoth };

struct Factor {
  struct Operand {
    Tensor values;
    Tensor scale;
  };

  Tensor matrix{};  // without FP8
  Buffer by_row{};  // without FP8, the matrix itself if the factor owns it
  Buffer by_column{};
  Tensor scale{};

  static Factor owning(Buffer matrix);

  [[nodiscard]] Operand rows() const;
  [[nodiscard]] Operand columns() const;
};

struct SwiGluGradients {
  Factor dgate_up;
  Factor y;  // by column
};

// Makes the factors that have one place in the model, such as one layer's input.
class FactorMaker {
 public:
  // Without a `scale` there is no FP8. What it holds from the last time is only the library's
  // guess, and changes no result. So there is no state to save, and recomputing changes no bit.
  FactorMaker(Executor& executor, DType format, const Tensor& scale)
      : executor_(executor), format_(format), scale_(scale) {}

  [[nodiscard]] bool fp8() const { return scale_.given(); }

  // `amax` is optional.
  [[nodiscard]] Factor of(const Tensor& matrix, Copies copies, const Tensor& amax = {}) const;
  // By row.
  [[nodiscard]] Factor of_swiglu(const Tensor& gate_up) const;
  // `y_maker` made the forward pass's result.
  [[nodiscard]] SwiGluGradients of_swiglu_backward(Buffer gate_up, Buffer dy,
                                                   const FactorMaker& y_maker) const;

 private:
  [[nodiscard]] Factor allocate(const Shape& shape, Copies copies) const;
  template <class Args>
  Factor quantize(Args args, const Shape& shape, Copies copies) const;

  Executor& executor_;
  DType format_;
  Tensor scale_;
};

}  // namespace trainer
