// Everything about a test case that should make no difference to an operator's correctness.
#pragma once

#include "support/random.h"
#include "support/view.h"

namespace stepfuse::test {

// The layouts that a header allows a tensor.
enum class Layout {
  kDense,
  kRows,    // the last stride is 1, and rows are one constant stride apart
  kSpaced,  // elements are one constant stride apart
  kHeads,   // the last stride is 1, and the others are free
  kAny,
};

// How much of that freedom a case uses.
enum class Placement {
  kPacked,     // dense, and aligned to 256 bytes
  kPadded,     // with gaps, but pointers and row strides keep their 16-byte alignment
  kScattered,  // any gaps, and any element-aligned pointer
};

// After a direct call, all but the first run it again and require the same bits.
enum class Execution {
  kDirect,
  kRepeated,
  kGraph,    // captured while the device holds only NaN, then replayed
  kStalled,  // while the inputs are still on their way, behind a stall on the stream
};

struct Conditions {
  uint64_t seed = 0;
  // Every optional tensor is given; otherwise each is drawn.
  bool all_tensors = true;
  // Outputs take the place of inputs, and inputs repeat a row, now and then.
  bool sharing = false;
  Placement placement = Placement::kPacked;
  // This tensor, counted in the order in which they are made, starts one element late.
  int moved_tensor = -1;
  // From 0, the least workspace, to 1, the preferred.
  double workspace_share = 1;
  // Added to that. Unlike a share, it does not grow with the room that a GPU's GEMMs prefer.
  int64_t spare_workspace_bytes = 0;
  int64_t workspace_misalignment = 0;
  Execution execution = Execution::kDirect;
  int repeats = 3;  // with kRepeated
  // If not 0, tensors whose first dimension is kTailRows are run as the last rows of this many. The
  // other rows are zeros and never reach the host, so billions of elements cost little time.
  int64_t batch_rows = 0;
  // How many of the main input's first sizes a modulation has. It is drawn if this is negative.
  int sample_rank = -1;
  // Modulations are always slices of one projection, and so are their gradients.
  bool sliced_modulations = false;
};

inline constexpr int64_t kTailRows = 8;

// Any tensors, sharing, placement and workspace; sometimes from a graph.
Conditions DrawConditions(uint64_t seed);

// A view whose data is null.
Tensor DrawStrides(Random& random, Dtype dtype, const Shape& shape, Layout layout,
                   Placement placement);

std::string Describe(const Conditions& conditions);

}  // namespace stepfuse::test
