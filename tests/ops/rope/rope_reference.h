// The rotation that RoPE and the fused q/k norm share: how to draw one, and its reference.
#pragma once

#include "support/op_tester.h"

namespace stepfuse::test {

struct Rotation {
  Tensor cos;
  Tensor sin;
  Tensor positions;
  stepfuse_rope_style style;
  int64_t rotary_dim;
  int64_t time_pairs;
  int64_t height_pairs;
  int64_t width_pairs;
  stepfuse_flag full_width;
};

// Copies the fields that both have: the fused norm's arguments have no sections.
template <typename From, typename To>
To WithRotation(const From& from, To to) {
  to.cos = from.cos;
  to.sin = from.sin;
  to.positions = from.positions;
  to.style = from.style;
  to.rotary_dim = from.rotary_dim;
  to.full_width = from.full_width;
  if constexpr (requires { to.time_pairs = from.time_pairs; }) {
    to.time_pairs = from.time_pairs;
    to.height_pairs = from.height_pairs;
    to.width_pairs = from.width_pairs;
  }
  return to;
}

struct TableForm {
  bool full_width = false;
  bool sections = false;
  bool complex = false;  // cos and sin are the parts of one fp32 table
};

enum class Direction { kForward, kBackward };

inline int64_t Seq(const Tensor& heads) { return heads.shape[heads.rank - 3]; }

inline int64_t Pairs(const Rotation& rotation, const Tensor& heads) {
  return (rotation.rotary_dim != 0 ? rotation.rotary_dim : Width(heads)) / 2;
}

inline int64_t PlaneOf(const Rotation& rotation, int64_t pair) {
  if (rotation.cos.rank < 4 || pair < rotation.time_pairs) return 0;
  return pair < rotation.time_pairs + rotation.height_pairs ? 1 : 2;
}

// Sections that end within a vector of pairs, or between two.
inline void DrawSections(Random& random, int64_t pairs, Rotation& rotation) {
  const int64_t multiple = random.OneOf({1, 8});
  rotation.time_pairs = multiple * random.Between(0, pairs / multiple);
  rotation.height_pairs = multiple * random.Between(0, (pairs - rotation.time_pairs) / multiple);
  rotation.width_pairs = pairs - rotation.time_pairs - rotation.height_pairs;
}

inline void DrawTables(OpTester& test, const Shape& shape, bool complex, Rotation& rotation) {
  if (complex) {
    const Tensor parts = test.Normal(kF32, WithWidth(shape, 2 * shape.back()), 0, 0.7);
    rotation.cos = WithStride(Slice(parts, -1, 0, shape.back()), -1, 2);
    rotation.sin = Moved(rotation.cos, SizeOf(kF32));
    return;
  }
  const Dtype dtype = test.random().FloatDtype();
  rotation.cos = test.Normal(dtype, shape, 0, 0.7, Layout::kAny);
  rotation.sin = test.Normal(dtype, shape, 0, 0.7, Layout::kAny);
}

// A q or k for a main input of [..., width]: the tokens are kept, with or without a
// batch, the width is made even, and the number of heads is drawn.
inline Tensor DrawHeads(OpTester& test, Dtype dtype, const Shape& shape) {
  Random& random = test.random();
  const int64_t tokens = Count(Leading(shape));
  // Heads go four at a time, so these counts end a group at each place.
  const int64_t heads = tokens > 1000 ? random.Between(1, 2) : random.OneOf({1, 3, 4, 5, 9});
  const int64_t head_dim = shape.back() + shape.back() % 2;
  const Shape heads_shape = shape.size() < 3 ? Shape{tokens, heads, head_dim}
                                             : Shape{shape[0], tokens / shape[0], heads, head_dim};
  return test.Normal(dtype, heads_shape, 0.1, 1, Layout::kHeads);
}

// Tables of any dtype and layout that suit `heads`. They hold any numbers, not just true rotations.
inline Rotation DrawRotation(OpTester& test, const Tensor& heads, TableForm form = {}) {
  Random& random = test.random();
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
  const int64_t pairs = Pairs(rotation, heads);
  rotation.full_width = form.full_width;
  Shape table_shape = maybe_batched({rows, form.full_width ? 2 * pairs : pairs});
  if (form.sections) {
    DrawSections(random, pairs, rotation);
    table_shape = {3, table_shape.size() == 3 ? table_shape[0] : 1, rows, table_shape.back()};
  }
  DrawTables(test, table_shape, form.complex, rotation);
  if (test.Gives(0.5)) {
    const Shape shape = maybe_batched({Seq(heads)});
    const Values positions = random.Integers(Count(shape), 0, rows - 1);
    rotation.positions = test.Input(random.IndexDtype(), shape, positions, Layout::kAny);
  }
  return rotation;
}

// `values`, which have the shape of `heads`, rotated by the tables from before the last call.
inline Refs Rotate(const OpTester& test, const Rotation& rotation, const Tensor& heads, Refs values,
                   Direction direction) {
  const Values cos = test.Before(rotation.cos);
  const Values sin = test.Before(rotation.sin);
  const Values positions = test.Before(rotation.positions);
  const int64_t pairs = Pairs(rotation, heads);
  const int64_t columns = Width(rotation.cos);
  const int64_t plane_size = std::ssize(cos) / (rotation.cos.rank == 4 ? 3 : 1);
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
    const int64_t row_start = row * columns % plane_size;
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const int64_t u_channel = interleaved ? 2 * pair : pair;
      const int64_t v_channel = interleaved ? 2 * pair + 1 : pair + pairs;
      const auto entry = [&](const Values& table, int64_t channel) {
        const int64_t column = columns == pairs ? pair : channel;
        return is_in_table ? table[PlaneOf(rotation, pair) * plane_size + row_start + column]
                           : kNan;
      };
      // The pair's matrix is (cos_u, u_from_v; v_from_u, cos_v).
      double u_from_v = -entry(sin, u_channel), v_from_u = entry(sin, v_channel);
      if (direction == Direction::kBackward) std::swap(u_from_v, v_from_u);
      Ref& first = values[head * head_dim + u_channel];
      Ref& second = values[head * head_dim + v_channel];
      const Ref u = first, v = second;
      first = u * entry(cos, u_channel) + v * u_from_v;
      second = v * entry(cos, v_channel) + u * v_from_u;
    }
  }
  return values;
}

}  // namespace stepfuse::test
