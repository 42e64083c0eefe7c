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

// A q or k for a main input of [..., width]: the tokens are kept, with or without a
// batch, the width is made even, and the number of heads is drawn.
Tensor DrawHeads(OpTester& test, Dtype dtype, const Shape& shape);

struct TableForm {
  bool full_width = false;
  bool sections = false;
  bool complex = false;  // cos and sin are the parts of one fp32 table
};

// Tables of any dtype and layout that suit `heads`. They hold any numbers, not just true rotations.
Rotation DrawRotation(OpTester& test, const Tensor& heads, TableForm form = {});

enum class Direction { kForward, kBackward };

// `values`, which have the shape of `heads`, rotated by the tables from before the last call.
Refs Rotate(const OpTester& test, const Rotation& rotation, const Tensor& heads, Refs values,
            Direction direction);

}  // namespace stepfuse::test
