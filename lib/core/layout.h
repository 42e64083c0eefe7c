// Several tensors of one shape and any strides, walked together in row-major order.
#pragma once

#include <array>
#include <cstdint>

#include "core/tensor.h"

namespace stepfuse {

template <size_t kOperands>
struct Layout {
  using Offsets = std::array<int64_t, kOperands>;

  // Innermost first. Dimensions that every operand walks as one are merged, so dense tensors have
  // rank 1.
  int rank = 1;
  std::array<int64_t, STEPFUSE_MAX_RANK> sizes{1};
  std::array<Offsets, STEPFUSE_MAX_RANK> strides{};
  // The first element of each. Their strides are the innermost ones.
  std::array<Values, kOperands> operands{};

  // Walks the first dimensions of `tensors`, which have sizes `shape`. Absent tensors are allowed.
  static Layout of(Shape shape, const std::array<Tensor, kOperands>& tensors) {
    Layout layout;
    layout.strides[0].fill(1);
    for (int dim = static_cast<int>(shape.sizes.size()) - 1; dim >= 0; --dim) {
      const int64_t size = shape.sizes[dim];
      if (size == 1) continue;
      const int outer = layout.rank - 1;
      Offsets strides{};
      bool merges = true;
      for (size_t i = 0; i < kOperands; ++i) {
        if (!tensors[i]) continue;
        strides[i] = tensors[i].stride(dim);
        merges = merges && strides[i] == layout.strides[outer][i] * layout.sizes[outer];
      }
      if (merges) {
        layout.sizes[outer] *= size;
      } else {
        const int place = layout.sizes[outer] == 1 ? outer : layout.rank++;
        layout.sizes[place] = size;
        layout.strides[place] = strides;
      }
    }
    for (size_t i = 0; i < kOperands; ++i) {
      layout.operands[i] = {tensors[i].data(), tensors[i].dtype(), layout.strides[0][i]};
    }
    return layout;
  }

  int64_t count() const { return Shape{{sizes.data(), static_cast<size_t>(rank)}}.count(); }

  // Where the index-th element lies in each operand.
  STEPFUSE_HOST_DEVICE Offsets offsets(int64_t index) const {
    Offsets result{};
    for (int dim = 0; dim < rank; ++dim) {
      int64_t position = index;
      if (dim + 1 < rank) {
        index /= sizes[dim];
        position -= index * sizes[dim];
      }
      for (size_t i = 0; i < kOperands; ++i) result[i] += position * strides[dim][i];
    }
    return result;
  }

  // Operand i, from an offset on along the innermost dimension.
  STEPFUSE_HOST_DEVICE Values operand(size_t i, int64_t offset) const {
    const Values& first = operands[i];
    return {static_cast<char*>(first.data) + offset * size_of(first.dtype), first.dtype,
            first.stride};
  }
};

}  // namespace stepfuse
