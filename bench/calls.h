// One call of each operator, on random data of a given dtype and width.
#pragma once

#include "scene.h"

namespace bench {

enum class Pass { kForward, kBackward };

Builder rms_norm(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder add_rms_norm(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder swiglu(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder geglu(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder tanh_geglu(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder softmax(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder log_softmax(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder embedding(Pass pass, stepfuse_dtype dtype, int64_t width);

struct GroupShape {
  int64_t channels;
  int64_t positions;
  int64_t groups;
  bool channels_last = false;
};
// A row is a sample.
Builder group_norm(Pass pass, stepfuse_dtype dtype, GroupShape shape);

// A row is a sequence, with Qwen3-8B's 32 + 8 heads of 128.
Builder rope(Pass pass, stepfuse_dtype dtype, int64_t seq);
Builder qk_norm_rope(Pass pass, stepfuse_dtype dtype, int64_t seq);
Builder rope_table(int64_t pairs);

Builder kl_div(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder cross_entropy(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder cross_entropy_one_pass(stepfuse_dtype dtype, int64_t width);

struct LinearLoss {
  int64_t hidden;
  int64_t vocab;
  bool frozen_head = false;
  // If not 0, the workspace is this much plus an fp32 copy of dx, not the preferred size.
  uint64_t small_workspace = 0;
};
Builder linear_cross_entropy(const LinearLoss& loss);
// The same products, uncut and with no loss between them.
Builder bare_gemms(const LinearLoss& loss);

Builder matmul(int64_t n, int64_t k);
Builder cast(stepfuse_dtype from, stepfuse_dtype to, int64_t width);
Builder scale_add(stepfuse_dtype dtype, int64_t width);
Builder fill(stepfuse_dtype dtype, int64_t width);
Builder sum_squares(stepfuse_dtype dtype, int64_t width);
Builder clip_factor();
// bf16 weights and gradients, with bf16 moments or with fp32 moments and master weights.
Builder adamw(stepfuse_dtype state, int64_t width);
// The platform's copy of one row tensor to another.
Builder platform_copy(stepfuse_dtype dtype, int64_t width);

}  // namespace bench
