#include "support/conditions.h"

#include <numeric>

namespace stepfuse::test {

Conditions DrawConditions(uint64_t seed) {
  Random random(~seed);
  return {
      .seed = seed,
      .all_tensors = false,
      .sharing = true,
      .placement = random.OneOf({Placement::kPacked, Placement::kPadded, Placement::kScattered}),
      .workspace_share = random.OneOf({0.0, 0.01, 0.3, 1.0}),
      .workspace_misalignment = random.OneOf({0, 0, 1, 4, 248}),
      .execution = random.Chance(0.1) ? Execution::kGraph : Execution::kDirect,
  };
}

Tensor DrawStrides(Random& random, Dtype dtype, const Shape& shape, Layout layout,
                   Placement placement) {
  Tensor view = DenseView(nullptr, dtype, shape);
  if (placement == Placement::kPacked || layout == Layout::kDense || shape.empty()) return view;
  const bool is_scattered = placement == Placement::kScattered;
  const bool strides_are_free = layout == Layout::kHeads || layout == Layout::kAny;
  const bool last_is_free = layout == Layout::kSpaced || (layout == Layout::kAny && is_scattered);

  // Dimensions from the innermost in memory to the outermost.
  std::vector<int> order(view.rank);
  std::iota(order.rbegin(), order.rend(), 0);
  if (strides_are_free) {
    for (int i = last_is_free ? 0 : 1; i < view.rank; ++i) {
      std::swap(order[i], order[random.Between(i, view.rank - 1)]);
    }
  }

  int64_t stride = last_is_free ? random.Between(1, 3) : 1;
  for (const int dim : order) {
    view.strides[dim] = stride;
    stride *= std::max<int64_t>(shape[dim], 1);
    if (strides_are_free || (layout == Layout::kRows && dim == order.front())) {
      stride += random.Between(0, 3) * (is_scattered ? 1 : 16 / SizeOf(dtype));
    }
  }
  return view;
}

std::string Describe(const Conditions& conditions) {
  static constexpr const char* kExecutions[] = {"direct", "repeated", "graph", "stalled"};
  std::string text = kExecutions[static_cast<int>(conditions.execution)];
  text += ", seed " + std::to_string(conditions.seed);
  if (conditions.workspace_misalignment != 0) {
    text += ", workspace moved by " + std::to_string(conditions.workspace_misalignment);
  }
  if (conditions.batch_rows != 0) {
    text += ", as the last of " + std::to_string(conditions.batch_rows) + " rows";
  }
  return text;
}

}  // namespace stepfuse::test
