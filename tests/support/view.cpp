#include "support/view.h"

namespace stepfuse::test {
namespace {

int Dimension(const Tensor& view, int dim) { return dim < 0 ? dim + view.rank : dim; }

std::string Bracketed(const int64_t* numbers, int count) {
  std::string text = "[";
  for (int i = 0; i < count; ++i) text.append(i > 0 ? "," : "").append(std::to_string(numbers[i]));
  return text + "]";
}

}  // namespace

Tensor DenseView(void* data, Dtype dtype, const Shape& shape) {
  Tensor view{};
  view.data = data;
  view.dtype = dtype;
  view.rank = shape.size();
  int64_t stride = 1;
  for (int dim = view.rank - 1; dim >= 0; --dim) {
    view.shape[dim] = shape[dim];
    view.strides[dim] = stride;
    stride *= std::max<int64_t>(shape[dim], 1);
  }
  return view;
}

Shape ShapeOf(const Tensor& view) { return {view.shape, view.shape + view.rank}; }

int64_t Count(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

int64_t Count(const Tensor& view) { return IsGiven(view) ? Count(ShapeOf(view)) : 0; }

int64_t SpanBytes(const Tensor& view) {
  if (Count(view) == 0) return 0;
  int64_t last = 0;
  for (int dim = 0; dim < view.rank; ++dim) last += (view.shape[dim] - 1) * view.strides[dim];
  return (last + 1) * SizeOf(view.dtype);
}

Shape Leading(const Shape& shape) { return {shape.begin(), shape.end() - 1}; }

Shape Appended(Shape shape, int64_t size) {
  shape.push_back(size);
  return shape;
}

Shape WithWidth(const Shape& shape, int64_t width) { return Appended(Leading(shape), width); }

Tensor Slice(Tensor view, int dim, int64_t first, int64_t count) {
  dim = Dimension(view, dim);
  view.shape[dim] = count;
  return Moved(view, first * view.strides[dim] * SizeOf(view.dtype));
}

Tensor WithStride(Tensor view, int dim, int64_t stride) {
  view.strides[Dimension(view, dim)] = stride;
  return view;
}

Tensor Transposed(Tensor view) {
  std::swap(view.shape[view.rank - 2], view.shape[view.rank - 1]);
  std::swap(view.strides[view.rank - 2], view.strides[view.rank - 1]);
  return view;
}

Tensor FirstRowRepeated(Tensor view) {
  std::fill_n(view.strides, view.rank - 1, 0);
  return view;
}

Tensor WithDtype(Tensor view, Dtype dtype) {
  view.dtype = dtype;
  return view;
}

Tensor Moved(Tensor view, int64_t bytes) {
  if (view.data != nullptr) view.data = AddressOf(view) + bytes;
  return view;
}

void ForEachRun(const Tensor& view, const std::function<void(int64_t, int64_t)>& visit) {
  const int64_t count = Count(view);
  int outer_rank = view.rank;
  int64_t run = 1;
  while (outer_rank > 0 && view.strides[outer_rank - 1] == run) run *= view.shape[--outer_rank];
  for (int64_t first = 0; first < count; first += run) {
    int64_t offset = 0;
    int64_t rest = first / run;
    for (int dim = outer_rank - 1; dim >= 0; --dim) {
      offset += rest % view.shape[dim] * view.strides[dim];
      rest /= view.shape[dim];
    }
    visit(offset * SizeOf(view.dtype), run);
  }
}

std::string Describe(const Tensor& view) {
  if (view.rank < 0 || view.rank > STEPFUSE_MAX_RANK) return "rank " + std::to_string(view.rank);
  std::string text = NameOf(view.dtype) + Bracketed(view.shape, view.rank);
  const Tensor dense = DenseView(nullptr, view.dtype, ShapeOf(view));
  if (!std::equal(view.strides, view.strides + view.rank, dense.strides)) {
    text.append("/").append(Bracketed(view.strides, view.rank));
  }
  const uintptr_t misalignment = reinterpret_cast<uintptr_t>(view.data) % 16;
  if (misalignment != 0) text.append("+").append(std::to_string(misalignment));
  return text;
}

std::string DescribeIndex(const Tensor& view, int64_t index) {
  int64_t coordinates[STEPFUSE_MAX_RANK] = {};
  for (int dim = view.rank - 1; dim >= 0; --dim) {
    coordinates[dim] = index % view.shape[dim];
    index /= view.shape[dim];
  }
  return Bracketed(coordinates, view.rank);
}

}  // namespace stepfuse::test
