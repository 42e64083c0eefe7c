// The rotation that RoPE and the fused q/k norm share: how to draw one, and its reference.
#pragma once

#include "support/rig.h"

namespace stepfuse::test {

struct Rotation {
  Tensor cos;
  Tensor sin;
  Tensor positions;
  stepfuse_rope_style style;
  int64_t rotary_dim;
};

// Each of the four argument structs has these fields.
template <typename From, typename To>
To WithRotation(const From& from, To to) {
  to.cos = from.cos;
  to.sin = from.sin;
  to.positions = from.positions;
  to.style = from.style;
  to.rotary_dim = from.rotary_dim;
  return to;
}

// A q or k for a main input of [..., width]: the tokens are kept, with or without a
// batch, the width is made even, and the number of heads is drawn.
Tensor DrawHeads(Rig& rig, Dtype dtype, const Shape& shape);

// Tables of any dtype and form that suit `heads`. They hold any numbers, not just true rotations.
Rotation DrawRotation(Rig& rig, const Tensor& heads);

enum class Direction { kForward = 1, kBackward = -1 };

// `values`, which have the shape of `heads`, rotated by the tables from before the last call.
Refs Rotate(const Rig& rig, const Rotation& rotation, const Tensor& heads, Refs values,
            Direction direction);

}  // namespace stepfuse::test
