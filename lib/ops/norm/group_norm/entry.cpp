#include <algorithm>
#include <bit>

#include "api/entry.h"

#include "ops/norm/group_norm/op.h"

namespace stepfuse {
namespace {

bool has_dense_samples(const Tensor& tensor, bool channels_last) {
  int64_t expected = 1;
  const auto next_is = [&](int dim) {
    const bool matches = tensor.size(dim) == 1 || tensor.stride(dim) == expected;
    expected *= tensor.size(dim);
    return matches;
  };
  bool dense = !channels_last || next_is(1);
  for (int dim = tensor.rank() - 1; dim >= (channels_last ? 2 : 1); --dim) {
    dense = dense && next_is(dim);
  }
  return dense || tensor.count() == 0;
}

GroupShape parse_shape(const Tensor& x, int64_t groups) {
  GroupShape shape;
  shape.batch = x.required().floating().ranked(2).size(0);
  shape.channels = x.size(1);
  shape.positions = Shape{x.shape().sizes.subspan(2)}.count();
  shape.groups = integer("groups", groups, 1);
  if (shape.channels == 0 || shape.channels % groups != 0) {
    invalid(Fault::kValue, "groups", " is ", groups, ", expected a divisor of x's ", shape.channels,
            " channels");
  }
  shape.group_channels = shape.channels / groups;
  check_below_2_31(x, shape.positions, "positions");
  check_below_2_31(x, std::max<int64_t>(shape.batch, 1) * shape.channels, "channels in the batch");
  shape.channels_last = !has_dense_samples(x, false);
  if (!has_dense_samples(x, shape.channels_last)) {
    unsupported(Fault::kLayout, "x", " has shape ", x.shape(), " and strides ", x.strides(),
                ", expected dense samples with channels first or last");
  }
  return shape;
}

Rows samples(const Tensor& tensor, const Tensor& x, const GroupShape& shape) {
  if (!tensor.like(x)) return {};
  if (!has_dense_samples(tensor, shape.channels_last)) {
    unsupported(Fault::kLayout, tensor.name(), " has shape ", tensor.shape(), " and strides ",
                tensor.strides(), ", expected dense samples with channels ",
                shape.channels_last ? "last" : "first", ", as x has");
  }
  return {tensor.data(), tensor.dtype(),
          shape.batch > 1 ? tensor.stride(0) : shape.channels * shape.positions};
}

Values per_channel(const Tensor& tensor, const Tensor& x) {
  return tensor.parameter_of(x).shaped({x.size(1)}).dense();
}

Values per_group(const Tensor& tensor, const GroupShape& shape) {
  return tensor.f32().shaped({shape.batch, shape.groups}).values();
}

// A size query does not know the GPU.
template <class Take>
WorkspaceSize for_either_size(const Take& take) {
  Workspace small;
  Workspace large;
  take(TileSize::kSmall, small);
  take(TileSize::kLarge, large);
  return WorkspaceSize::exactly(std::max(small.used(), large.used()));
}

}  // namespace

stepfuse_group_norm_forward_args GroupNormForward::defaults() {
  stepfuse_group_norm_forward_args args{};
  args.groups = 1;
  args.eps = 1e-5;
  return args;
}

GroupNormForward GroupNormForward::parse(const stepfuse_group_norm_forward_args& args,
                                         Arguments& check) {
  const Tensor x = check.input("x", args.x);
  GroupNormForward op;
  op.shape = parse_shape(x, args.groups);
  op.x = samples(x, x, op.shape);
  op.weight = per_channel(check.input("weight", args.weight), x);
  op.bias = per_channel(check.input("bias", args.bias), x);
  op.eps = real("eps", args.eps, 0);
  op.y = samples(check.output("y", args.y, {x}).required(), x, op.shape);
  op.mean = per_group(check.output("mean", args.mean), op.shape);
  op.rstd = per_group(check.output("rstd", args.rstd), op.shape);
  return op;
}

WorkspaceSize GroupNormForward::workspace(Backend backend) const {
  if (backend == Backend::kCpu) return {};
  return for_either_size(
      [&](TileSize size, Workspace& counter) { tiling(size).take_scratch(shape, counter); });
}

stepfuse_group_norm_backward_args GroupNormBackward::defaults() {
  stepfuse_group_norm_backward_args args{};
  args.groups = 1;
  return args;
}

GroupNormBackward GroupNormBackward::parse(const stepfuse_group_norm_backward_args& args,
                                           Arguments& check) {
  const Tensor x = check.input("x", args.x);
  const Tensor dy = check.input("dy", args.dy).required();
  const Tensor weight = check.input("weight", args.weight);
  GroupNormBackward op;
  op.shape = parse_shape(x, args.groups);
  op.x = samples(x, x, op.shape);
  op.dy = samples(dy, x, op.shape);
  op.weight = per_channel(weight, x);
  op.mean = per_group(check.input("mean", args.mean).required(), op.shape);
  op.rstd = per_group(check.input("rstd", args.rstd).required(), op.shape);
  op.dx = samples(check.output("dx", args.dx, {dy}), x, op.shape);
  op.dweight =
      parameter_gradient(check.output("dweight", args.dweight), weight, x, args.accumulate);
  op.dbias = {per_channel(check.output("dbias", args.dbias), x), op.dweight.accumulate};
  return op;
}

GroupNormBackward::OnChipParts GroupNormBackward::on_chip_parts() const {
  constexpr int64_t kWarp = 32;
  constexpr int64_t kLeastLanes = 4;
  const int64_t packet = 16 / size_of(x.dtype);
  if (shape.channels_last || shape.positions < 2 * packet) return {};
  if (shape.group_channels == 1) return {1, 0, 1};
  const int64_t run = std::min(shape.positions & -shape.positions, kWarp * packet);
  if (run < kLeastLanes * packet) return {};
  return {static_cast<int>(run / packet), std::countr_zero(static_cast<uint64_t>(run)),
          shape.positions / run};
}

float* GroupNormBackward::take_segment_sums(const GroupTiling& tiling, Workspace& workspace) const {
  const int64_t rows = wants_parameters() ? shape.batch * tiling.parts + kFoldedRows : 0;
  return workspace.take<float>(rows * 2 * shape.channels);
}

GroupNormBackward::CudaScratch GroupNormBackward::take_scratch(Workspace& workspace) const {
  const int64_t parts = wants_parameters() ? on_chip_parts().count : 0;
  return {workspace.take<std::array<float, 2>>(shape.batch * shape.channels * parts),
          workspace.take<std::array<double, 2>>(kMaxShares)};
}

WorkspaceSize GroupNormBackward::workspace(Backend backend) const {
  if (backend == Backend::kCpu || (!dx && !wants_parameters())) return {};
  return for_either_size([&](TileSize size, Workspace& counter) {
    const GroupTiling tiles = tiling(size);
    take_scratch(counter);
    tiles.take_scratch(shape, counter);
    take_segment_sums(tiles, counter);
  });
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_group_norm_forward, GroupNormForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_group_norm_backward, GroupNormBackward)
