/* Divergences between distributions. core.h has the rules that all operators share. */
#ifndef STEPFUSE_DIVERGENCE_H
#define STEPFUSE_DIVERGENCE_H

#include "core.h"
#include "loss.h"

#ifdef __cplusplus
extern "C" {
#endif

/* KL divergence, as torch.nn.functional.kl_div has it. With p = target, or exp(target) with
 * log_target, each element is p * (log(p) - x), and exactly 0 where p is 0, whatever x holds.
 *
 * SUM adds the elements, MEAN divides that by their number, and BATCHMEAN by x's first size. With a
 * row_mask, a dropped row is never read, has elements and gradients of 0 and is not counted, and
 * BATCHMEAN's divisor shrinks by the share of rows dropped: at rank 2 it is the rows kept. A mean
 * over nothing is 0. */
typedef struct stepfuse_kl_div_forward_args {
  uint64_t struct_size;
  stepfuse_tensor x;        /* [..., width] float: log-probabilities */
  stepfuse_tensor target;   /* like x */
  stepfuse_tensor row_mask; /* optional [...] U8 or index, at any one constant stride: 0 drops */
  stepfuse_tensor loss;     /* out, one F32; with NONE, like x, and may be x or target */
  stepfuse_flag log_target;
  stepfuse_reduction reduction; /* default MEAN */
} stepfuse_kl_div_forward_args;

stepfuse_status stepfuse_kl_div_forward_init(stepfuse_kl_div_forward_args* args, size_t size);
stepfuse_status stepfuse_kl_div_forward_workspace(stepfuse_backend backend,
                                                  const stepfuse_kl_div_forward_args* args,
                                                  stepfuse_workspace_size* size);
stepfuse_status stepfuse_kl_div_forward(const stepfuse_launch* launch,
                                        const stepfuse_kl_div_forward_args* args);

/*   dx = -g p      dtarget = g (log(p) + 1 - x), times p with log_target, and 0 where p is 0
 *
 * g is dloss over the reduction's divisor, times the element's delement_loss. */
typedef struct stepfuse_kl_div_backward_args {
  uint64_t struct_size;
  stepfuse_tensor x;      /* like target; needed only for dtarget */
  stepfuse_tensor target; /* [..., width] float */
  stepfuse_tensor row_mask;
  stepfuse_scalar dloss;         /* default 1 */
  stepfuse_tensor delement_loss; /* optional, like target; NONE only */
  stepfuse_tensor dx;            /* optional out, like target; may be x or delement_loss */
  stepfuse_tensor dtarget;       /* optional out, like target; may be target or delement_loss */
  stepfuse_flag log_target;
  stepfuse_reduction reduction;
} stepfuse_kl_div_backward_args;

stepfuse_status stepfuse_kl_div_backward_init(stepfuse_kl_div_backward_args* args, size_t size);
stepfuse_status stepfuse_kl_div_backward_workspace(stepfuse_backend backend,
                                                   const stepfuse_kl_div_backward_args* args,
                                                   stepfuse_workspace_size* size);
stepfuse_status stepfuse_kl_div_backward(const stepfuse_launch* launch,
                                         const stepfuse_kl_div_backward_args* args);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_DIVERGENCE_H */
