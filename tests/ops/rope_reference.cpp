#include "ops/rope_reference.h"

namespace stepfuse::test {
namespace {

int64_t Seq(const Tensor& heads) { return heads.shape[heads.rank - 3]; }

}  // namespace

Tensor DrawHeads(Rig& rig, Dtype dtype, const Shape& shape) {
  Random& random = rig.random();
  const int64_t tokens = Count(Leading(shape));
  // Heads go four at a time, so these counts end a group at each place.
  const int64_t heads = tokens > 1000 ? random.Between(1, 2) : random.OneOf({1, 3, 4, 5, 9});
  const int64_t head_dim = shape.back() + shape.back() % 2;
  const Shape heads_shape = shape.size() < 3 ? Shape{tokens, heads, head_dim}
                                             : Shape{shape[0], tokens / shape[0], heads, head_dim};
  return rig.Bell(dtype, heads_shape, 0.1, 1, Layout::kHeads);
}

Rotation DrawRotation(Rig& rig, const Tensor& heads) {
  Random& random = rig.random();
  const auto maybe_batched = [&](Shape shape) {
    if (heads.rank == 4 && random.Chance(0.7)) {
      shape.insert(shape.begin(), random.OneOf({int64_t{1}, heads.shape[0]}));
    }
    return shape;
  };

  Rotation rotation{};
  rotation.style = random.OneOf({STEPFUSE_ROPE_HALF, STEPFUSE_ROPE_INTERLEAVED});
  const int64_t head_dim = Width(heads);
  const int64_t multiple = head_dim >= 16 && random.Chance(0.7) ? 16 : 2;
  if (random.Chance()) rotation.rotary_dim = multiple * random.Between(1, head_dim / multiple);

  const int64_t rows = Seq(heads) + random.Between(1, 3);
  const Shape table_shape =
      maybe_batched({rows, (rotation.rotary_dim != 0 ? rotation.rotary_dim : head_dim) / 2});
  const Dtype table_dtype = random.FloatDtype();
  rotation.cos = rig.Bell(table_dtype, table_shape, 0, 0.7, Layout::kAny);
  rotation.sin = rig.Bell(table_dtype, table_shape, 0, 0.7, Layout::kAny);
  if (rig.Gives(0.5)) {
    const Shape shape = maybe_batched({Seq(heads)});
    const Values positions = random.Integers(Count(shape), 0, rows - 1);
    rotation.positions = rig.Input(random.IndexDtype(), shape, positions, Layout::kAny);
  }
  return rotation;
}

Refs Rotate(const Rig& rig, const Rotation& rotation, const Tensor& heads, Refs values,
            Direction direction) {
  const Values cos = rig.Before(rotation.cos);
  const Values sin = rig.Before(rotation.sin);
  const Values positions = rig.Before(rotation.positions);
  const int64_t pairs = Width(rotation.cos);
  const int64_t table_rows = rotation.cos.shape[rotation.cos.rank - 2];
  const int64_t head_dim = Width(heads);
  const bool interleaved = rotation.style == STEPFUSE_ROPE_INTERLEAVED;

  for (int64_t head = 0; head < std::ssize(values) / head_dim; ++head) {
    const int64_t token = head / heads.shape[heads.rank - 2];
    // Tables and positions without a batch repeat, which the remainders below bring about.
    const int64_t position =
        positions.empty() ? token % Seq(heads) : std::llround(positions[token % positions.size()]);
    const bool is_in_table = position >= 0 && position < table_rows;
    const int64_t row = token / Seq(heads) * table_rows + (is_in_table ? position : 0);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const size_t entry = (row * pairs + pair) % cos.size();
      const double c = is_in_table ? cos[entry] : kNan;
      const double s = static_cast<int>(direction) * sin[entry];
      Ref& first = values[head * head_dim + (interleaved ? 2 * pair : pair)];
      Ref& second = values[head * head_dim + (interleaved ? 2 * pair + 1 : pair + pairs)];
      const Ref u = first, v = second;
      first = u * c - v * s;
      second = v * c + u * s;
    }
  }
  return values;
}

}  // namespace stepfuse::test
