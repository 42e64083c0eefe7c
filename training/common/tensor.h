#pragma once

#include <stepfuse.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace trainer {

using DType = stepfuse_dtype;
constexpr DType kF32 = STEPFUSE_DTYPE_F32;
constexpr DType kBF16 = STEPFUSE_DTYPE_BF16;
constexpr DType kF16 = STEPFUSE_DTYPE_F16;
constexpr DType kI8 = STEPFUSE_DTYPE_I8;
constexpr DType kI32 = STEPFUSE_DTYPE_I32;
constexpr DType kI64 = STEPFUSE_DTYPE_I64;
constexpr DType kU8 = STEPFUSE_DTYPE_U8;

using Shape = std::vector<int64_t>;

int64_t element_count(const Shape& shape);
size_t byte_count(DType dtype, const Shape& shape);
// "[2, 3]".
std::string shape_text(const Shape& shape);

// The ABI's borrowed view, with the ways to make one view from another. A default Tensor is "not
// given". In a dry pass the data pointer is null, and stays null in every view made from it.
class Tensor : public stepfuse_tensor {
 public:
  Tensor() : stepfuse_tensor{} {}
  // Dense and row-major.
  Tensor(void* memory, DType element_type, const Shape& sizes);

  [[nodiscard]] bool given() const { return dtype != STEPFUSE_DTYPE_NONE; }
  [[nodiscard]] Shape sizes() const { return {shape, shape + rank}; }
  [[nodiscard]] size_t bytes() const { return byte_count(dtype, sizes()); }

  [[nodiscard]] Tensor slice(int dim, int64_t start, int64_t length) const;
  // Takes one index of `dim` and drops the dimension.
  [[nodiscard]] Tensor select(int dim, int64_t index) const;
  // Splits `dim` into several whose product is its size.
  [[nodiscard]] Tensor unflatten(int dim, const Shape& parts) const;

 private:
  [[nodiscard]] Tensor with_dim_replaced(int dim, const Shape& parts) const;
};

}  // namespace trainer
