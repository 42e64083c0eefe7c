// The checks that FP8's and INT8's operators share.
#pragma once

#include "core/error.h"
#include "core/tensor.h"

namespace stepfuse {

inline constexpr int64_t kOperandAlignment = 16;

inline Tensor float_matrix(const Tensor& tensor) {
  return tensor.required().floating().ranked(2, 2);
}

// As the tensor cores need it. The CPU asks the same, so that what runs there runs on a GPU.
inline Rows aligned_matrix(const Tensor& tensor) {
  const Rows rows = tensor.matrix();
  const auto bits = reinterpret_cast<uintptr_t>(rows.data) | rows.stride * size_of(rows.dtype);
  if (tensor.count() > 0 && bits % kOperandAlignment != 0) {
    unsupported(Fault::kLayout, tensor.name(), " has data at ", rows.data, " and strides ",
                tensor.strides(), ", expected each row to start on ", kOperandAlignment, " bytes");
  }
  return rows;
}

}  // namespace stepfuse
