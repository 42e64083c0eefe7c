/* Scaled dot-product attention. core.h has the rules that all operators share.
 *
 *   s = scale * q k^T      lse = logsumexp(s)      y = softmax(s) v
 *
 * for each head, over the keys that a query sees. Query head h reads key and value head
 * h / (heads / kv_heads). head_dim is at most 512. A head's last dimension has stride 1 and its
 * other strides are free, so q, k and v can be views of one packed buffer. lse is dense.
 *
 * Query i sees every key of its sequence; with `causal`, none after key i; with `window`, none
 * before key i - window + 1; and with `offsets`, only those of its own document. One that sees no
 * key has a y of 0. A NaN or infinity in a token may also reach tokens that do not see it.
 *
 * Document d is the tokens from offsets[d] up to offsets[d + 1], and may be empty. Offsets start at
 * 0, never fall, and end at seq. If they do not, or a document exceeds `longest`, the CPU refuses
 * the call and a GPU fills every output with NaN.
 *
 * In 16 bits a GPU rounds softmax(s) and the gradient of s to T before it multiplies by them.
 *
 * Plans. A GPU runs cuDNN's kernels, which are compiled for one case, so a call there needs a plan.
 * Fill in the arguments, make a plan of them, and put it in `plan`. It then serves every call that
 * differs only in its data pointers, which must be multiples of 16, or in a `longest` that rounds
 * up to the same multiple of 128. Where cuDNN is absent or cannot serve the case, as in F32, making
 * the plan fails and says why. The caller may then set `tiled`, for the library's own kernels,
 * which are slower and need no plan. The CPU always works in tiles, and takes a plan or none. Tiles
 * need memory in proportion to the length.
 *
 * A size query for a GPU, with neither a plan nor `tiled`, gives a bound for cuDNN on Hopper. */
#ifndef STEPFUSE_SDPA_H
#define STEPFUSE_SDPA_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* It may be used by any number of threads, and with any context of the device that it was made for.
 * It must outlive the work, and the CUDA graphs, that use it. */
typedef struct stepfuse_sdpa_plan stepfuse_sdpa_plan;

/* Attention's result, and what its backward pass needs beside. */
typedef struct stepfuse_sdpa_forward_args {
  uint64_t struct_size;
  stepfuse_tensor q;       /* [batch, seq, heads, head_dim] float */
  stepfuse_tensor k;       /* [batch, kv_seq, kv_heads, head_dim] T */
  stepfuse_tensor v;       /* like k */
  stepfuse_tensor offsets; /* optional [bounds] index: batch must be 1, and kv_seq be seq */
  stepfuse_tensor y;       /* out, like q */
  stepfuse_tensor lse;     /* out [batch, heads, seq] F32 */
  double scale;            /* default 0, which means 1 / sqrt(head_dim) */
  stepfuse_flag causal;
  int64_t window; /* default 0, which means none; needs causal, and kv_seq to be seq */
  /* default 0, which means seq; needs offsets: the most tokens in a document. A tight one saves
   * cuDNN time and memory */
  int64_t longest;
  stepfuse_flag tiled;
  const stepfuse_sdpa_plan* plan;
} stepfuse_sdpa_forward_args;

stepfuse_status stepfuse_sdpa_forward_init(stepfuse_sdpa_forward_args* args, size_t size);
stepfuse_status stepfuse_sdpa_forward_workspace(stepfuse_backend backend,
                                                const stepfuse_sdpa_forward_args* args,
                                                stepfuse_workspace_size* size);
stepfuse_status stepfuse_sdpa_forward(const stepfuse_launch* launch,
                                      const stepfuse_sdpa_forward_args* args);

/* The gradients of attention. Give it the options that the forward pass had, and all of its keys:
 * y and lse cannot be merged from several calls. One pass may be tiled and the other not. */
typedef struct stepfuse_sdpa_backward_args {
  uint64_t struct_size;
  stepfuse_tensor dy;      /* like q */
  stepfuse_tensor q;       /* as in the forward pass */
  stepfuse_tensor k;       /* as in the forward pass */
  stepfuse_tensor v;       /* as in the forward pass */
  stepfuse_tensor offsets; /* as in the forward pass */
  stepfuse_tensor y;       /* like q */
  stepfuse_tensor lse;     /* [batch, heads, seq] F32 */
  stepfuse_tensor dq;      /* optional out, like q */
  stepfuse_tensor dk;      /* optional out, like k */
  stepfuse_tensor dv;      /* optional out, like k */
  double scale;
  stepfuse_flag causal;
  int64_t window;
  int64_t longest;
  /* Makes cuDNN repeat bit for bit, as tiles always do. Its workspace then grows with the square of
   * the length, and it takes no offsets */
  stepfuse_flag deterministic;
  stepfuse_flag tiled;
  const stepfuse_sdpa_plan* plan;
} stepfuse_sdpa_backward_args;

stepfuse_status stepfuse_sdpa_backward_init(stepfuse_sdpa_backward_args* args, size_t size);
stepfuse_status stepfuse_sdpa_backward_workspace(stepfuse_backend backend,
                                                 const stepfuse_sdpa_backward_args* args,
                                                 stepfuse_workspace_size* size);
stepfuse_status stepfuse_sdpa_backward(const stepfuse_launch* launch,
                                       const stepfuse_sdpa_backward_args* args);

/* These make a plan for calls like `args`, whose data pointers and `plan` they ignore. Unlike an
 * operator, they may compile, allocate and synchronise. The first one opens cuDNN. A case that it
 * cannot serve, or its absence, is STEPFUSE_UNSUPPORTED.
 *
 * Only Hopper's kernels in cuDNN 9.14 to 9.19 are known to be right. With any others, and with
 * portable_kernels, a plan is first tried against the tiled kernels on a tiny batch, and refused if
 * they disagree. */
stepfuse_status stepfuse_sdpa_forward_plan(const stepfuse_context* context,
                                           const stepfuse_sdpa_forward_args* args,
                                           stepfuse_sdpa_plan** plan);
stepfuse_status stepfuse_sdpa_backward_plan(const stepfuse_context* context,
                                            const stepfuse_sdpa_backward_args* args,
                                            stepfuse_sdpa_plan** plan);
/* What runs the plan's calls, as "tiled" or "cuDNN 9.19.0", perhaps with remarks after a comma.
 * Never null; valid until the plan is destroyed. */
const char* stepfuse_sdpa_plan_description(const stepfuse_sdpa_plan* plan);
/* Null is allowed. */
void stepfuse_sdpa_plan_destroy(stepfuse_sdpa_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_SDPA_H */
