#include "core/arguments.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/error.h"

namespace stepfuse {
namespace {

// The dimensions that are longer than 1, widest stride first.
class Steps {
 public:
  explicit Steps(const Tensor& tensor) {
    for (int dim = 0; dim < tensor.rank(); ++dim) {
      if (tensor.size(dim) == 1) continue;
      const Step step{tensor.stride(dim), tensor.size(dim)};
      auto* const end = steps_.begin() + count_++;
      auto* const place = std::upper_bound(steps_.begin(), end, step, std::greater{});
      std::move_backward(place, end, end + 1);
      *place = step;
    }
  }

  // Whether the element at this offset belongs to the tensor.
  bool reach(int64_t offset) const {
    for (size_t i = 0; i < count_; ++i) {
      const auto [stride, size] = steps_[i];
      if (stride > 0) offset -= std::min(offset / stride, size - 1) * stride;
    }
    return offset == 0;
  }

  bool overlap() const {
    int64_t span = 1;
    for (size_t i = count_; i-- > 0;) {
      const auto [stride, size] = steps_[i];
      if (stride < span) return true;
      span += (size - 1) * stride;
    }
    return false;
  }

 private:
  using Step = std::pair<int64_t, int64_t>;
  std::array<Step, STEPFUSE_MAX_RANK> steps_{};
  size_t count_ = 0;
};

uintptr_t address(const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data()); }

bool holds(const Tensor& tensor, uintptr_t element) {
  if (element < address(tensor)) return false;
  const auto offset = static_cast<int64_t>((element - address(tensor)) / size_of(tensor.dtype()));
  int64_t last = 0;
  for (int dim = 0; dim < tensor.rank(); ++dim) last += (tensor.size(dim) - 1) * tensor.stride(dim);
  return offset <= last && Steps(tensor).reach(offset);
}

// Whether either end of `inner`'s first row is an element of `outer`.
bool starts_inside(const Tensor& inner, const Tensor& outer) {
  const int64_t row_end = inner.rank() > 0 ? (inner.width() - 1) * inner.stride(-1) : 0;
  return holds(outer, address(inner)) ||
         holds(outer, address(inner) + row_end * size_of(inner.dtype()));
}

bool same_view(const Tensor& a, const Tensor& b) {
  if (a.data() != b.data() || a.dtype() != b.dtype() || a.shape() != b.shape()) return false;
  for (int dim = 0; dim < a.rank(); ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) return false;
  }
  return true;
}

}  // namespace

Tensor Arguments::input(const char* name, const stepfuse_tensor& view) {
  const Tensor tensor(name, view);
  if (tensor.count() > 0) entries_.at(count_++) = {tensor};
  return tensor;
}

Tensor Arguments::output(const char* name, const stepfuse_tensor& view,
                         std::initializer_list<Tensor> may_be) {
  const Tensor tensor(name, view);
  if (tensor.count() == 0) return tensor;
  if (Steps(tensor).overlap()) {
    unsupported(Fault::kLayout, name, " has shape ", tensor.shape(), " and strides ",
                tensor.strides(), ", so its elements overlap");
  }
  Entry entry{tensor, true};
  for (const Tensor& allowed : may_be) {
    for (size_t i = 0; i < count_; ++i) {
      if (entries_[i].tensor.name() == allowed.name()) entry.may_be |= 1U << i;
    }
  }
  entries_.at(count_++) = entry;
  return tensor;
}

Scalar Arguments::scalar(const char* name, const stepfuse_scalar& scalar) {
  const Tensor tensor = input(name, scalar.tensor).single();
  if (is_fp8(tensor.dtype()))
    invalid(Fault::kDtype, name, " has dtype ", name_of(tensor.dtype()), ", expected any but FP8");
  return {tensor ? 0 : real(name, scalar.value), tensor.values()};
}

void Arguments::check_memory(const void* workspace, size_t workspace_bytes) const {
  const auto scratch = reinterpret_cast<uintptr_t>(workspace);
  for (size_t i = 0; i < count_; ++i) {
    const auto& [tensor, written, may_be] = entries_[i];
    if (tensor.data() == nullptr) {
      invalid(Fault::kNullData, tensor.name(), " has shape ", tensor.shape(), " but null data");
    }
    if (address(tensor) % size_of(tensor.dtype()) != 0) {
      invalid(Fault::kLayout, tensor.name(), " has data at ", tensor.data(),
              ", which is not aligned for ", name_of(tensor.dtype()));
    }
    if (workspace_bytes > 0 &&
        (address(tensor) - scratch < workspace_bytes || holds(tensor, scratch))) {
      invalid(Fault::kOverlap, tensor.name(), " overlaps the workspace");
    }
    for (size_t j = 0; j < i; ++j) {
      const Tensor& other = entries_[j].tensor;
      if (!written && !entries_[j].written) continue;
      if (!starts_inside(tensor, other) && !starts_inside(other, tensor)) continue;
      const bool allowed = (may_be >> j & 1U) != 0;
      if (allowed && same_view(tensor, other)) continue;
      invalid(Fault::kOverlap, tensor.name(), " overlaps ", other.name(),
              allowed ? " without being the same view" : ", which is not allowed");
    }
  }
}

bool flag(const char* name, stepfuse_flag value) { return integer(name, value, 0, 1) == 1; }

double number(const char* name, double value, double least, double most) {
  if (least <= value && value <= most) return value;
  invalid(Fault::kValue, name, " is ", value, ", expected a number from ", least, " to ", most);
}

float real(const char* name, double value, double least, double most) {
  return static_cast<float>(number(name, value, least, most));
}

double positive(const char* name, double value) {
  if (number(name, value) <= 0)
    invalid(Fault::kValue, name, " is ", value, ", expected a positive number");
  return value;
}

int64_t integer(const char* name, int64_t value, int64_t least, int64_t most) {
  if (least <= value && value <= most) return value;
  if (most == std::numeric_limits<int64_t>::max()) {
    invalid(Fault::kValue, name, " is ", value, ", expected at least ", least);
  }
  invalid(Fault::kValue, name, " is ", value, ", expected ", least, " to ", most);
}

ParameterGradient parameter_gradient(const Tensor& gradient, const Tensor& parameter,
                                     const Tensor& activation, stepfuse_flag accumulate) {
  return {gradient.needs(parameter).parameter_of(activation).shaped(parameter.shape()).dense(),
          flag("accumulate", accumulate)};
}

void check_below_2_31(const Tensor& tensor, int64_t count, const char* what) {
  if (count > std::numeric_limits<int32_t>::max()) {
    unsupported(Fault::kShape, tensor.name(), " has ", count, " ", what,
                ", beyond the limit of 2^31 - 1");
  }
}

}  // namespace stepfuse
