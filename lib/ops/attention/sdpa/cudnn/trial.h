// The host's side of trying cuDNN's kernel on a tiny batch. On GPUs other than Hopper, cuDNN has
// accepted graphs that it could not run rightly.
#pragma once

#include <span>
#include <vector>

#include "ops/attention/sdpa/op.h"

namespace stepfuse::sdpa {

// The same heads, layout and kind of mask, at lengths that cross tiles and end as the case's do.
// It has no data.
Attention trial_case(const Attention& op);

// Documents that start inside tiles: one of a single token, one longer than a tile, and one empty.
std::vector<int32_t> trial_offsets(int seq);

// Both are the elements of an operand, in order. Throws an Error if any token is off by more than
// rounding explains.
void compare(const Attention& op, Operand operand, std::span<const float> actual,
             std::span<const float> expected);

}  // namespace stepfuse::sdpa
