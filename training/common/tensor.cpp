#include "common/tensor.h"

#include <fmt/ranges.h>

#include <functional>
#include <numeric>
#include <stdexcept>

#include "common/text.h"

namespace trainer {
namespace {

void require(bool condition, const char* violation) {
  if (!condition) throw std::logic_error(violation);
}

}  // namespace

int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

size_t byte_count(DType dtype, const Shape& shape) {
  return element_count(shape) * stepfuse_dtype_size(dtype);
}

std::string shape_text(const Shape& shape) { return formatted("[{}]", fmt::join(shape, ", ")); }

Tensor::Tensor(void* memory, DType element_type, const Shape& sizes) : stepfuse_tensor{} {
  data = memory;
  dtype = element_type;
  rank = 1;
  strides[0] = 1;
  *this = with_dim_replaced(0, sizes);
}

Tensor Tensor::slice(int dim, int64_t start, int64_t length) const {
  require(start >= 0 && length >= 0 && start + length <= shape[dim], "a slice leaves its tensor");
  Tensor view = *this;
  view.shape[dim] = length;
  if (data != nullptr) {
    view.data = static_cast<std::byte*>(data) + byte_count(dtype, {start, strides[dim]});
  }
  return view;
}

Tensor Tensor::select(int dim, int64_t index) const {
  return slice(dim, index, 1).with_dim_replaced(dim, {});
}

Tensor Tensor::unflatten(int dim, const Shape& parts) const {
  require(element_count(parts) == shape[dim], "unflatten changes the number of elements");
  return with_dim_replaced(dim, parts);
}

Tensor Tensor::with_dim_replaced(int dim, const Shape& parts) const {
  Tensor view;
  view.data = data;
  view.dtype = dtype;
  view.rank = rank - 1 + static_cast<int>(parts.size());
  require(view.rank <= STEPFUSE_MAX_RANK, "a tensor has too many dimensions");

  int unset = view.rank;
  const auto prepend = [&](int64_t size, int64_t stride) {
    view.shape[--unset] = size;
    view.strides[unset] = stride;
  };
  for (int kept = rank - 1; kept > dim; --kept) prepend(shape[kept], strides[kept]);
  int64_t stride = strides[dim];
  for (size_t part = parts.size(); part-- > 0; stride *= parts[part]) prepend(parts[part], stride);
  for (int kept = dim - 1; kept >= 0; --kept) prepend(shape[kept], strides[kept]);
  return view;
}

}  // namespace trainer
