/* Rotary position embedding. core.h has the rules that all operators share.
 *
 * Heads (q, k, their outputs and gradients) are [batch, seq, heads, head_dim] or [seq, heads,
 * head_dim], with head_dim even and of stride 1, and any other strides: a slice of packed QKV or a
 * permuted [batch, heads, seq, head_dim] needs no copy. k may have its own head count. A tensor
 * holds fewer than 2^31 heads in all.
 *
 * Tables (cos, sin) are [rows, rotary_dim / 2] or [1 or batch, rows, rotary_dim / 2], of one float
 * dtype, with any strides. Token s reads row s, or row positions[b, s]. A position outside the
 * table makes that token's rotated channels NaN. The real and imaginary parts of a complex table
 * (Llama 4) are two such views, with a last stride of 2.
 *
 * With full_width, tables have rotary_dim columns (transformers, FLUX): each channel has its own
 * column, and (u, v) becomes (u cos_u - v sin_u, v cos_v + u sin_v).
 *
 * With sections, stepfuse_rope_forward and stepfuse_rope_backward take M-RoPE's tables (Qwen2-VL),
 * [3, 1 or batch, rows, columns]: the first time_pairs pairs read plane 0, the next height_pairs
 * plane 1, and the rest plane 2. */
#ifndef STEPFUSE_ROPE_H
#define STEPFUSE_ROPE_H

#include "core.h"
#include "norm.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int64_t stepfuse_rope_style;
enum {
  STEPFUSE_ROPE_HALF = 0,       /* pair i is channels (i, i + rotary_dim / 2): Llama, Qwen */
  STEPFUSE_ROPE_INTERLEAVED = 1 /* pair i is channels (2i, 2i + 1) */
};

/* Pair i, (u, v), becomes (u cos_i - v sin_i, v cos_i + u sin_i). Channels from rotary_dim on pass
 * through. */
typedef struct stepfuse_rope_forward_args {
  uint64_t struct_size;
  stepfuse_tensor q;   /* [..., seq, heads, head_dim] float */
  stepfuse_tensor k;   /* optional [..., seq, k_heads, head_dim] T */
  stepfuse_tensor cos; /* [..., rows, rotary_dim / 2] float */
  stepfuse_tensor sin; /* like cos */
  /* optional [..., seq] index; below rows: [seq] or [1 or batch, seq], with any strides */
  stepfuse_tensor positions;
  stepfuse_tensor q_out;     /* out, like q; may be q */
  stepfuse_tensor k_out;     /* out, like k; may be k: only with k */
  stepfuse_rope_style style; /* default HALF */
  int64_t rotary_dim;        /* even; default 0, which means head_dim */
  /* M-RoPE's three sections add up to rotary_dim / 2, or are all 0 when there are none */
  int64_t time_pairs;
  int64_t height_pairs;
  int64_t width_pairs;
  stepfuse_flag full_width; /* the tables have rotary_dim columns */
} stepfuse_rope_forward_args;

stepfuse_status stepfuse_rope_forward_init(stepfuse_rope_forward_args* args, size_t size);
stepfuse_status stepfuse_rope_forward_workspace(stepfuse_backend backend,
                                                const stepfuse_rope_forward_args* args,
                                                stepfuse_workspace_size* size);
stepfuse_status stepfuse_rope_forward(const stepfuse_launch* launch,
                                      const stepfuse_rope_forward_args* args);

/* The transposed rotation: (du, dv) becomes (du cos_u + dv sin_v, dv cos_v - du sin_u). */
typedef struct stepfuse_rope_backward_args {
  uint64_t struct_size;
  stepfuse_tensor dq_out; /* [..., seq, heads, head_dim] float; needed only for dq */
  stepfuse_tensor dk_out; /* [..., seq, k_heads, head_dim] T; needed only for dk */
  stepfuse_tensor cos;
  stepfuse_tensor sin;
  stepfuse_tensor positions;
  stepfuse_tensor dq; /* optional out, like dq_out; may be dq_out */
  stepfuse_tensor dk; /* optional out, like dk_out; may be dk_out */
  stepfuse_rope_style style;
  int64_t rotary_dim;
  int64_t time_pairs;
  int64_t height_pairs;
  int64_t width_pairs;
  stepfuse_flag full_width;
} stepfuse_rope_backward_args;

stepfuse_status stepfuse_rope_backward_init(stepfuse_rope_backward_args* args, size_t size);
stepfuse_status stepfuse_rope_backward_workspace(stepfuse_backend backend,
                                                 const stepfuse_rope_backward_args* args,
                                                 stepfuse_workspace_size* size);
stepfuse_status stepfuse_rope_backward(const stepfuse_launch* launch,
                                       const stepfuse_rope_backward_args* args);

/* RMSNorm over each head (see norm.h), then RoPE, in one pass, as Qwen3 has them. With LLAMA
 * rounding the norm's result is rounded to T before it is rotated, as two separate operators would
 * leave it. head_dim is at most 512. */
typedef struct stepfuse_qk_norm_rope_forward_args {
  uint64_t struct_size;
  stepfuse_tensor q;
  stepfuse_tensor k;
  stepfuse_tensor q_weight; /* optional [head_dim] parameter */
  stepfuse_tensor k_weight; /* optional [head_dim] parameter */
  stepfuse_tensor cos;
  stepfuse_tensor sin;
  stepfuse_tensor positions;
  stepfuse_tensor q_out; /* out, like q; may be q */
  stepfuse_tensor k_out; /* out, like k; may be k: only with k */
  stepfuse_rope_style style;
  int64_t rotary_dim;
  double eps; /* default 2^-23 */
  double weight_offset;
  stepfuse_norm_rounding rounding;
  stepfuse_flag full_width;
} stepfuse_qk_norm_rope_forward_args;

stepfuse_status stepfuse_qk_norm_rope_forward_init(stepfuse_qk_norm_rope_forward_args* args,
                                                   size_t size);
stepfuse_status stepfuse_qk_norm_rope_forward_workspace(
    stepfuse_backend backend, const stepfuse_qk_norm_rope_forward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_qk_norm_rope_forward(const stepfuse_launch* launch,
                                              const stepfuse_qk_norm_rope_forward_args* args);

/* Rebuilds each head's rstd from q and k, so the forward pass saves nothing but its inputs. */
typedef struct stepfuse_qk_norm_rope_backward_args {
  uint64_t struct_size;
  stepfuse_tensor dq_out; /* like q */
  stepfuse_tensor dk_out; /* optional, like k: given with k */
  stepfuse_tensor q;
  stepfuse_tensor k;
  stepfuse_tensor q_weight;
  stepfuse_tensor k_weight;
  stepfuse_tensor cos;
  stepfuse_tensor sin;
  stepfuse_tensor positions;
  stepfuse_tensor dq;        /* optional out, like q; may be dq_out */
  stepfuse_tensor dk;        /* optional out, like k; may be dk_out */
  stepfuse_tensor dq_weight; /* optional out [head_dim] parameter; needs q_weight */
  stepfuse_tensor dk_weight; /* optional out [head_dim] parameter; needs k_weight */
  stepfuse_rope_style style;
  int64_t rotary_dim;
  double eps;
  double weight_offset;
  stepfuse_norm_rounding rounding;
  stepfuse_flag accumulate; /* add to dq_weight and dk_weight */
  stepfuse_flag full_width;
} stepfuse_qk_norm_rope_backward_args;

stepfuse_status stepfuse_qk_norm_rope_backward_init(stepfuse_qk_norm_rope_backward_args* args,
                                                    size_t size);
stepfuse_status stepfuse_qk_norm_rope_backward_workspace(
    stepfuse_backend backend, const stepfuse_qk_norm_rope_backward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_qk_norm_rope_backward(const stepfuse_launch* launch,
                                               const stepfuse_qk_norm_rope_backward_args* args);

/* The rope_type values of transformers, whose config keys name the fields below. */
typedef int64_t stepfuse_rope_scaling;
enum {
  STEPFUSE_ROPE_SCALING_DEFAULT = 0,
  STEPFUSE_ROPE_SCALING_LINEAR = 1,
  STEPFUSE_ROPE_SCALING_LLAMA3 = 2,
  STEPFUSE_ROPE_SCALING_YARN = 3
};

/* Builds the tables, in float64: row p, column i holds A cos(p f_i) and A sin(p f_i). f_i is
 * theta^(-2i / rotary_dim) after scaling, and A is 1 except with YARN. */
typedef struct stepfuse_rope_table_args {
  uint64_t struct_size;
  stepfuse_tensor cos; /* out [..., rotary_dim / 2] float */
  stepfuse_tensor sin; /* out, like cos */
  /* optional [...] index: each row's p. Needed above rank 2; without it, p is the row's number */
  stepfuse_tensor positions;
  double theta; /* default 10000 */
  stepfuse_rope_scaling scaling;
  double factor; /* default 1 */
  /* needed by LLAMA3 and YARN; default 0, which means unset */
  int64_t original_max_position_embeddings;
  double low_freq_factor;  /* LLAMA3; default 1 */
  double high_freq_factor; /* LLAMA3; default 4 */
  double beta_fast;        /* YARN; default 32 */
  double beta_slow;        /* YARN; default 1 */
  /* YARN's A; default 0, which means derived from factor and the next two */
  double attention_factor;
  double mscale;          /* YARN; default 0, which means unset */
  double mscale_all_dim;  /* YARN; default 0, which means unset */
  stepfuse_flag truncate; /* YARN; default 1 */
} stepfuse_rope_table_args;

stepfuse_status stepfuse_rope_table_init(stepfuse_rope_table_args* args, size_t size);
stepfuse_status stepfuse_rope_table_workspace(stepfuse_backend backend,
                                              const stepfuse_rope_table_args* args,
                                              stepfuse_workspace_size* size);
stepfuse_status stepfuse_rope_table(const stepfuse_launch* launch,
                                    const stepfuse_rope_table_args* args);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_ROPE_H */
