/* The optimizer step, with nothing read on the host: stepfuse_sum_squares over each gradient, then
 * stepfuse_clip_factor once, then stepfuse_adamw over each parameter. core.h has the rules that all
 * operators share. */
#ifndef STEPFUSE_OPTIMIZER_H
#define STEPFUSE_OPTIMIZER_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* out = sum(x^2). */
typedef struct stepfuse_sum_squares_args {
  uint64_t struct_size;
  stepfuse_tensor x;        /* [...] float: dense, of any size */
  stepfuse_tensor out;      /* out, one F32 */
  stepfuse_flag accumulate; /* add to out */
} stepfuse_sum_squares_args;

stepfuse_status stepfuse_sum_squares_init(stepfuse_sum_squares_args* args, size_t size);
stepfuse_status stepfuse_sum_squares_workspace(stepfuse_backend backend,
                                               const stepfuse_sum_squares_args* args,
                                               stepfuse_workspace_size* size);
stepfuse_status stepfuse_sum_squares(const stepfuse_launch* launch,
                                     const stepfuse_sum_squares_args* args);

/*   norm = grad_scale * sqrt(sum(sum_squares))      skip = norm is not finite
 *   factor = grad_scale * min(1, max_norm / (norm + 1e-6)), or 0 with skip
 *
 * Every output is optional. */
typedef struct stepfuse_clip_factor_args {
  uint64_t struct_size;
  stepfuse_tensor sum_squares; /* [...] F32: at one constant stride */
  stepfuse_scalar grad_scale;  /* default 1; the inverse of a loss scale */
  double max_norm;             /* default 0, which means no clipping */
  stepfuse_tensor norm;        /* optional out, one F32 */
  stepfuse_tensor factor;      /* optional out, one F32 */
  stepfuse_tensor skip;        /* optional out, one I32: 0 or 1 */
  stepfuse_tensor step; /* optional in and out, one index: the updates made; + 1 unless skip */
} stepfuse_clip_factor_args;

stepfuse_status stepfuse_clip_factor_init(stepfuse_clip_factor_args* args, size_t size);
stepfuse_status stepfuse_clip_factor_workspace(stepfuse_backend backend,
                                               const stepfuse_clip_factor_args* args,
                                               stepfuse_workspace_size* size);
stepfuse_status stepfuse_clip_factor(const stepfuse_launch* launch,
                                     const stepfuse_clip_factor_args* args);

/* How many adjacent I8 moments share a scale. */
#define STEPFUSE_ADAMW_BLOCK_SIZE 128

/* One step of torch.optim.AdamW, in place. With p the master weight if given, and otherwise param:
 *
 *   g = grad * grad_factor      m = beta1 m + (1 - beta1) g      v = beta2 v + (1 - beta2) g^2
 *   p = p (1 - lr weight_decay) - lr m / (1 - beta1^step) / (sqrt(v / (1 - beta2^step)) + eps)
 *
 * BF16 moments, and a BF16 param with no master, are rounded stochastically so that small updates
 * are not lost. The noise is a hash of (seed, step, first_index + i), so a parameter gets the same
 * update whole or in shards. All tensors are dense and, but for the scales, of one shape, of any
 * size.
 *
 * I8 moments are codes, with two scales for each block of 128 elements in row-major order. The last
 * block may be shorter. Codes and scales start as zeros. With codes a (exp_avg) and b (exp_avg_sq):
 *
 *   v = exp_avg_sq_scale * 2^floor(b / 8) * (1 + (b mod 8) / 8)
 *   m = exp_avg_scale * a * sqrt(v)
 *
 * The update uses the new moments before they are rounded. Then exp_avg_sq_scale becomes the least
 * power of two, from 2^-110, whose codes reach the block's largest v, and exp_avg_scale makes the
 * largest |a| 127. Both codes are rounded stochastically, but a v below the range of b is raised to
 * its least value. A moment that is not finite makes a scale NaN, and with it the whole block. A
 * shard must start where a block does. */
typedef struct stepfuse_adamw_args {
  uint64_t struct_size;
  /* in and out [...] float: F16 needs master. With master it receives round(p) */
  stepfuse_tensor param;
  stepfuse_tensor master;      /* optional in and out [...] F32 */
  stepfuse_tensor grad;        /* [...] float */
  stepfuse_tensor exp_avg;     /* in and out [...] F32 or BF16 or I8: m */
  stepfuse_tensor exp_avg_sq;  /* in and out, like exp_avg: v */
  stepfuse_scalar lr;          /* default 1e-3 */
  stepfuse_scalar step;        /* from 1; default 1 */
  stepfuse_scalar grad_factor; /* default 1 */
  stepfuse_scalar skip;        /* when not 0, nothing is written; default 0 */
  double beta1;                /* default 0.9 */
  double beta2;                /* default 0.999 */
  double eps;                  /* default 1e-8 */
  double weight_decay;         /* default 0.01 */
  uint64_t seed;
  uint64_t first_index; /* with I8 moments, a multiple of 128 */
  /* With master, param is read too. Where it is not round(master), something has written to it
   * since the last step, and p starts from param. */
  stepfuse_flag follow_param;
  /* optional in and out [...] F32: one for each block, in any shape. I8 moments need it, and others
   * refuse it */
  stepfuse_tensor exp_avg_scale;
  stepfuse_tensor exp_avg_sq_scale; /* optional in and out, like exp_avg_scale */
} stepfuse_adamw_args;

stepfuse_status stepfuse_adamw_init(stepfuse_adamw_args* args, size_t size);
stepfuse_status stepfuse_adamw_workspace(stepfuse_backend backend, const stepfuse_adamw_args* args,
                                         stepfuse_workspace_size* size);
stepfuse_status stepfuse_adamw(const stepfuse_launch* launch, const stepfuse_adamw_args* args);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_OPTIMIZER_H */
