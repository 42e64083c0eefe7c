// Arithmetic on tensor views. Nothing here touches an element.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "support/number.h"

namespace stepfuse::test {

using Tensor = stepfuse_tensor;
using Shape = std::vector<int64_t>;

inline constexpr Tensor kAbsent{};

Tensor DenseView(void* data, Dtype dtype, const Shape& shape);

inline bool IsGiven(const Tensor& view) { return view.dtype != STEPFUSE_DTYPE_NONE; }
inline std::byte* AddressOf(const Tensor& view) { return static_cast<std::byte*>(view.data); }
inline int64_t Width(const Tensor& view) { return view.shape[view.rank - 1]; }
Shape ShapeOf(const Tensor& view);
int64_t Count(const Shape& shape);
// 0 for an absent tensor.
int64_t Count(const Tensor& view);
// Bytes from the first element to the end of the last.
int64_t SpanBytes(const Tensor& view);

// All but the last dimension.
Shape Leading(const Shape& shape);
Shape Appended(Shape shape, int64_t size);
Shape WithWidth(const Shape& shape, int64_t width);

// A negative `dim` counts from the end.
Tensor Slice(Tensor view, int dim, int64_t first, int64_t count);
Tensor WithStride(Tensor view, int dim, int64_t stride);
// The last two dimensions change places.
Tensor Transposed(Tensor view);
// Every row is the first.
Tensor FirstRowRepeated(Tensor view);
Tensor WithDtype(Tensor view, Dtype dtype);
Tensor Moved(Tensor view, int64_t bytes);

// Calls visit(byte offset, count) for runs of adjacent elements, in row-major order.
void ForEachRun(const Tensor& view, const std::function<void(int64_t, int64_t)>& visit);

// As in "bf16[4,1023]", with the strides and the address modulo 16 where they are unusual.
std::string Describe(const Tensor& view);
// The coordinates of the element that is `index`th in row-major order, as in "[3,17]".
std::string DescribeIndex(const Tensor& view, int64_t index);

}  // namespace stepfuse::test
