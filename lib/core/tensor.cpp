#include "core/tensor.h"

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <numeric>
#include <ostream>
#include <string>

#include "core/error.h"

namespace stepfuse {
namespace {

// Far beyond any memory, and small enough that sums of byte offsets cannot overflow.
constexpr int64_t kMaxElements = int64_t{1} << 48;

bool product_is_too_large(int64_t a, int64_t b) {
  int64_t product = 0;
  return __builtin_mul_overflow(a, b, &product) || product > kMaxElements;
}

}  // namespace

const char* name_of(DType dtype) {
  constexpr std::array kNames{"NONE", "F32", "BF16", "F16",  "I32",
                              "I64",  "U8",  "I8",   "E4M3", "E5M2"};
  return kNames.at(static_cast<size_t>(dtype));
}

int64_t Shape::count() const {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies{});
}

bool Shape::operator==(const Shape& other) const {
  return std::equal(sizes.begin(), sizes.end(), other.sizes.begin(), other.sizes.end());
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (size_t i = 0; i < shape.sizes.size(); ++i) out << (i > 0 ? ", " : "") << shape.sizes[i];
  return out << ']';
}

Tensor::Tensor(const char* name, const stepfuse_tensor& view) : name_(name) {
  if (view.dtype == STEPFUSE_DTYPE_NONE) {
    if (view.data != nullptr)
      invalid(Fault::kDtype, name, " has data but dtype 0, which means not given");
    return;
  }
  view_ = &view;
  if (size_of(dtype()) == 0) invalid(Fault::kDtype, name, " has unknown dtype ", view.dtype);
  if (view.rank < 0 || view.rank > STEPFUSE_MAX_RANK) {
    invalid(Fault::kShape, name, " has rank ", view.rank, ", expected 0 to ", STEPFUSE_MAX_RANK);
  }
  for (const uint64_t word : view.reserved) {
    if (word != 0) invalid(Fault::kValue, name, " has a reserved word that is not zero");
  }
  int64_t elements = 1;
  for (int dim = 0; dim < rank(); ++dim) {
    if (size(dim) < 0)
      invalid(Fault::kShape, name, " has shape ", shape(), ", with a negative size");
    if (stride(dim) < 0)
      unsupported(Fault::kLayout, name, " has strides ", strides(), "; none may be negative");
    const int64_t length = std::max<int64_t>(size(dim), 1);
    const bool too_many = product_is_too_large(elements, length);
    if (too_many || product_is_too_large(length - 1, stride(dim))) {
      unsupported(too_many ? Fault::kShape : Fault::kLayout, name, " has shape ", shape(),
                  " and strides ", strides(), ", beyond the limit of 2^48 elements");
    }
    elements *= length;
  }
}

Shape Tensor::first_sizes(int count) const {
  if (count <= 0) return {};
  return {{view_->shape, static_cast<size_t>(count)}};
}

Tensor Tensor::required() const {
  if (!*this) invalid(Fault::kMissing, name_, " is required but was not given");
  return *this;
}

Tensor Tensor::needs(const Tensor& other) const {
  if (*this && !other)
    invalid(Fault::kCombination, name_, " needs ", other.name_, ", which was not given");
  return *this;
}

Tensor Tensor::absent_because(const char* reason) const {
  if (*this) invalid(Fault::kCombination, name_, " must not be given: ", reason);
  return *this;
}

Tensor Tensor::of(std::initializer_list<DType> dtypes) const {
  if (!*this || std::find(dtypes.begin(), dtypes.end(), dtype()) != dtypes.end()) return *this;
  std::string expected;
  for (const DType allowed : dtypes) {
    expected += (expected.empty() ? "" : " or ") + std::string(name_of(allowed));
  }
  invalid(Fault::kDtype, name_, " has dtype ", name_of(dtype()), ", expected ", expected);
}

Tensor Tensor::parameter_of(const Tensor& activation) const {
  return activation.dtype() == DType::kF32 ? f32() : of({activation.dtype(), DType::kF32});
}

Tensor Tensor::ranked(int least, int most) const {
  if (!*this || (least <= rank() && rank() <= most)) return *this;
  invalid(Fault::kShape, name_, " has shape ", shape(), " of rank ", rank(), ", expected rank ",
          least, least == most ? "" : " to " + std::to_string(most));
}

Tensor Tensor::shaped(Shape expected) const {
  if (*this && shape() != expected)
    invalid(Fault::kShape, name_, " has shape ", shape(), ", expected ", expected);
  return *this;
}

Tensor Tensor::shaped_as_rows_of(const Tensor& other, int64_t width) const {
  std::array<int64_t, STEPFUSE_MAX_RANK + 1> sizes{};
  const auto leading = other.leading_shape().sizes;
  *std::copy(leading.begin(), leading.end(), sizes.begin()) = width;
  return shaped(Shape{{sizes.data(), leading.size() + 1}});
}

Tensor Tensor::single() const {
  if (*this && count() != 1)
    invalid(Fault::kShape, name_, " has shape ", shape(), ", expected one element");
  return *this;
}

int64_t Tensor::constant_stride(int dims, int64_t if_single) const {
  if (count() == 0) return if_single;
  int64_t step = if_single;
  int64_t walked = 1;
  for (int dim = dims - 1; dim >= 0; --dim) {
    if (size(dim) == 1) continue;
    if (walked == 1) step = stride(dim);
    if (stride(dim) != step * walked) {
      unsupported(Fault::kLayout, name_, " has shape ", shape(), " and strides ", strides(),
                  ", expected its first ", dims, " dimensions to step at one constant stride");
    }
    walked *= size(dim);
  }
  return step;
}

Rows Tensor::rows() const {
  if (!*this) return {};
  ranked(1);
  if (width() > kMaxWidth) {
    unsupported(Fault::kShape, name_, " has rows of ", width(),
                " elements, beyond the limit of 2^30");
  }
  if (width() > 1 && count() > 0 && stride(-1) != 1) {
    unsupported(Fault::kLayout, name_, " has stride ", stride(-1),
                " in its last dimension, expected 1");
  }
  const int64_t row_stride = constant_stride(rank() - 1, width());
  constexpr int64_t kLimit = std::numeric_limits<int32_t>::max();
  if (std::max(row_count(), row_stride) > kLimit) {
    unsupported(row_count() > kLimit ? Fault::kShape : Fault::kLayout, name_, " has ", row_count(),
                " rows, ", row_stride, " elements apart, beyond the limit of 2^31 - 1 for each");
  }
  return {data(), dtype(), row_stride};
}

Rows Tensor::matrix() const {
  const Rows view = rows();
  if (view && view.stride < width()) {
    unsupported(Fault::kLayout, name_, " has rows of ", width(), " elements only ", view.stride,
                " apart, expected rows that do not overlap");
  }
  return view;
}

Values Tensor::values() const { return {data(), dtype(), constant_stride(rank(), 1)}; }

Values Tensor::dense() const {
  const Values view = values();
  if (view.stride != 1) {
    unsupported(Fault::kLayout, name_, " has shape ", shape(), " and strides ", strides(),
                ", expected it dense");
  }
  return view;
}

}  // namespace stepfuse
