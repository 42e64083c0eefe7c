// One call of each operator, on random data of a given dtype and width.
#pragma once

#include "scene.h"

namespace bench {

enum class Pass { kForward, kBackward };

Builder rms_norm(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder add_rms_norm(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder layer_norm(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder swiglu(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder geglu(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder tanh_geglu(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder softmax(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder log_softmax(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder sparsemax(Pass pass, stepfuse_dtype dtype, int64_t width);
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
Builder mrope(Pass pass, stepfuse_dtype dtype, int64_t seq);
Builder complex_rope(Pass pass, stepfuse_dtype dtype, int64_t seq);
Builder full_width_rope(Pass pass, stepfuse_dtype dtype, int64_t seq);
Builder qk_norm_rope(Pass pass, stepfuse_dtype dtype, int64_t seq);
Builder rope_table(int64_t pairs);

// A row is a sample, with one row of each modulation.
struct SampleShape {
  int64_t tokens;
  int64_t width;
};
// Without weight and bias, as AdaLN has it.
Builder modulated_layer_norm(Pass pass, SampleShape shape);
Builder modulated_rms_norm(Pass pass, SampleShape shape);
Builder modulate(Pass pass, SampleShape shape);
Builder broadcast_add(Pass pass, SampleShape shape);
Builder gated_residual(Pass pass, SampleShape shape);
// Along the tokens. Each is the other's backward pass.
Builder concat(SampleShape shape, int64_t first_tokens);
Builder split(SampleShape shape, int64_t first_tokens);

// A row is a sample. The kernel's sizes are odd, and padding keeps the length.
struct AttentionShape {
  int64_t channels;
  int64_t length;
  int64_t groups;
  int64_t height;
  int64_t width;
  bool sparse = false;
};
Builder multi_token_attention(Pass pass, const AttentionShape& shape);

Builder kl_div(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder jsd(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder tvd(Pass pass, stepfuse_dtype dtype, int64_t width);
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

// The teacher has the student's sizes.
struct Distillation {
  int64_t hidden;
  int64_t vocab;
  double beta;
};
// The forward pass gives the gradients too, so either pass has four products.
Builder linear_jsd(Pass pass, const Distillation& loss);
Builder bare_gemms(const Distillation& loss);

struct MlpShape {
  int64_t hidden;
  int64_t intermediate;
};
Builder tiled_mlp(Pass pass, MlpShape shape);
// Three products forward. Eight backward, of which two make gate and up again.
Builder bare_gemms(Pass pass, MlpShape shape);

// A row is an output.
Builder flash_norm_fold(Pass pass, stepfuse_dtype dtype, int64_t inputs);
Builder flash_norm_linear(Pass pass, int64_t inputs, int64_t outputs);
// The same layer as RMSNorm and a product, which keeps the normalised input for the backward pass.
Builder norm_then_matmul(Pass pass, int64_t inputs, int64_t outputs);

// out = a b
Work product(Scene& scene, const stepfuse_tensor& a, bool transpose_a, const stepfuse_tensor& b,
             bool transpose_b, const stepfuse_tensor& out);
Builder matmul(int64_t n, int64_t k);
// A row is a sample: one product (rank 3), or one for each of its heads (rank 4).
struct BatchedShape {
  int64_t heads;  // 0 at rank 3
  int64_t m;
  int64_t k;
  int64_t n;
};
Builder batched_matmul(Pass pass, BatchedShape shape);

struct Fp8Form {
  bool transposed = false;  // beside the copy by row
  bool guessed = true;
};
Builder fp8_quantize(int64_t width, Fp8Form form);
// With the copies that the trainer asks for.
Builder fp8_swiglu(Pass pass, stepfuse_dtype dtype, int64_t width);
Builder measured_rms_norm(int64_t width);

Builder cast(stepfuse_dtype from, stepfuse_dtype to, int64_t width);
Builder scale_add(stepfuse_dtype dtype, int64_t width);
// It is its own backward pass.
Builder scale(stepfuse_dtype dtype, int64_t width);
Builder conv_rot_quantize(stepfuse_dtype dtype, int64_t width);
Builder conv_rot_dequantize(stepfuse_dtype dtype, int64_t width);
Builder fill(stepfuse_dtype dtype, int64_t width);
Builder sum_squares(stepfuse_dtype dtype, int64_t width);
Builder clip_factor();
// bf16 weights and gradients, with bf16 moments or with fp32 moments and master weights.
Builder adamw(stepfuse_dtype state, int64_t width);
// The platform's copy of one row tensor to another.
Builder platform_copy(stepfuse_dtype dtype, int64_t width);

}  // namespace bench
