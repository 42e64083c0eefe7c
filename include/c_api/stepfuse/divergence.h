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
  stepfuse_tensor x;      /* [..., width] float: log-probabilities */
  stepfuse_tensor target; /* like x */
  /* optional [...] U8 or index: at any one constant stride; 0 drops the row */
  stepfuse_tensor row_mask;
  stepfuse_tensor loss;         /* out, one F32; with NONE, like x; may be x or target */
  stepfuse_flag log_target;     /* target holds log-probabilities */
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

/* The generalised Jensen-Shannon divergence. With Q = exp(x), P = exp(target) and
 * M = beta P + (1 - beta) Q, each element is
 *
 *   beta P (target - log M) + (1 - beta) Q (x - log M)
 *
 * except at the ends: P (target - x) at beta 0, which is KL(P || Q), and Q (x - target) at beta 1.
 * A term whose P or Q is 0 is exactly 0. Reductions and row_mask are as for KL divergence, except
 * that BATCHMEAN divides by the rows kept at any rank. */
typedef struct stepfuse_jsd_forward_args {
  uint64_t struct_size;
  stepfuse_tensor x;      /* [..., width] float: the student's log-probabilities */
  stepfuse_tensor target; /* like x: the teacher's */
  /* optional [...] U8 or index: at any one constant stride; 0 drops the row */
  stepfuse_tensor row_mask;
  stepfuse_tensor loss;         /* out, one F32; with NONE, like x; may be x or target */
  double beta;                  /* in [0, 1]; default 0.5 */
  stepfuse_reduction reduction; /* default BATCHMEAN */
} stepfuse_jsd_forward_args;

stepfuse_status stepfuse_jsd_forward_init(stepfuse_jsd_forward_args* args, size_t size);
stepfuse_status stepfuse_jsd_forward_workspace(stepfuse_backend backend,
                                               const stepfuse_jsd_forward_args* args,
                                               stepfuse_workspace_size* size);
stepfuse_status stepfuse_jsd_forward(const stepfuse_launch* launch,
                                     const stepfuse_jsd_forward_args* args);

/*   beta       dx / g                       dtarget / g
 *   0          -P                           P (target - x + 1)
 *   between    (1 - beta) Q (x - log M)     beta P (target - log M)
 *   1          Q (x - target + 1)           -Q
 *
 * g is as for KL divergence, and a gradient whose P or Q is 0 is exactly 0. */
typedef struct stepfuse_jsd_backward_args {
  uint64_t struct_size;
  stepfuse_tensor x;      /* [..., width] float */
  stepfuse_tensor target; /* like x */
  stepfuse_tensor row_mask;
  stepfuse_scalar dloss;         /* default 1 */
  stepfuse_tensor delement_loss; /* optional, like x; NONE only */
  stepfuse_tensor dx;            /* optional out, like x; may be x or delement_loss */
  stepfuse_tensor dtarget;       /* optional out, like x; may be target or delement_loss */
  double beta;                   /* default 0.5 */
  stepfuse_reduction reduction;  /* default BATCHMEAN */
} stepfuse_jsd_backward_args;

stepfuse_status stepfuse_jsd_backward_init(stepfuse_jsd_backward_args* args, size_t size);
stepfuse_status stepfuse_jsd_backward_workspace(stepfuse_backend backend,
                                                const stepfuse_jsd_backward_args* args,
                                                stepfuse_workspace_size* size);
stepfuse_status stepfuse_jsd_backward(const stepfuse_launch* launch,
                                      const stepfuse_jsd_backward_args* args);

/* Total variation distance: each element is |x - target| / 2. Reductions and row_mask are as for
 * JSD. */
typedef struct stepfuse_tvd_forward_args {
  uint64_t struct_size;
  stepfuse_tensor x;      /* [..., width] float: probabilities */
  stepfuse_tensor target; /* like x */
  /* optional [...] U8 or index: at any one constant stride; 0 drops the row */
  stepfuse_tensor row_mask;
  stepfuse_tensor loss;         /* out, one F32; with NONE, like x; may be x or target */
  stepfuse_reduction reduction; /* default BATCHMEAN */
} stepfuse_tvd_forward_args;

stepfuse_status stepfuse_tvd_forward_init(stepfuse_tvd_forward_args* args, size_t size);
stepfuse_status stepfuse_tvd_forward_workspace(stepfuse_backend backend,
                                               const stepfuse_tvd_forward_args* args,
                                               stepfuse_workspace_size* size);
stepfuse_status stepfuse_tvd_forward(const stepfuse_launch* launch,
                                     const stepfuse_tvd_forward_args* args);

/* dx = g sign(x - target) / 2, which is 0 at a tie, and dtarget = -dx. g is as for KL divergence.
 */
typedef struct stepfuse_tvd_backward_args {
  uint64_t struct_size;
  stepfuse_tensor x;      /* [..., width] float */
  stepfuse_tensor target; /* like x */
  stepfuse_tensor row_mask;
  stepfuse_scalar dloss;         /* default 1 */
  stepfuse_tensor delement_loss; /* optional, like x; NONE only */
  stepfuse_tensor dx;            /* optional out, like x; may be x or delement_loss */
  stepfuse_tensor dtarget;       /* optional out, like x; may be target or delement_loss */
  stepfuse_reduction reduction;  /* default BATCHMEAN */
} stepfuse_tvd_backward_args;

stepfuse_status stepfuse_tvd_backward_init(stepfuse_tvd_backward_args* args, size_t size);
stepfuse_status stepfuse_tvd_backward_workspace(stepfuse_backend backend,
                                                const stepfuse_tvd_backward_args* args,
                                                stepfuse_workspace_size* size);
stepfuse_status stepfuse_tvd_backward(const stepfuse_launch* launch,
                                      const stepfuse_tvd_backward_args* args);

/* Distillation from hidden states. A token's loss is the sum of JSD's elements (so KL divergence at
 * beta 0 or 1) between
 *
 *   log_softmax(round(x weight^T) / temperature)   and the same of the teacher's pair,
 *
 * with no factor of temperature^2. BATCHMEAN divides the sum by the tokens kept, at any rank, and
 * is 0 if none is. A dropped token has token_loss 0 and zero gradient. The teacher gets no
 * gradient.
 *
 * Both models' logits are made a chunk at a time in the workspace, which picks the plan, and
 * dweight is rounded at most 8 times, all as in stepfuse_linear_cross_entropy_forward. Given dx or
 * dweight, it writes the gradients of dloss * loss (with NONE, of dloss * sum(token_loss)) in the
 * same pass of four GEMMs, or eight where it must walk the vocabulary. Every output is optional. */
typedef struct stepfuse_linear_jsd_forward_args {
  uint64_t struct_size;
  stepfuse_tensor x;              /* [..., hidden] float */
  stepfuse_tensor weight;         /* [vocab, hidden] parameter */
  stepfuse_tensor teacher_x;      /* [..., teacher_hidden] T */
  stepfuse_tensor teacher_weight; /* [vocab, teacher_hidden] parameter */
  /* optional [...] U8 or index: at any one constant stride; 0 drops the row */
  stepfuse_tensor row_mask;
  double beta;                  /* in [0, 1]; default 0.5 */
  double temperature;           /* positive; default 1 */
  stepfuse_reduction reduction; /* default BATCHMEAN; not MEAN */
  stepfuse_tensor loss;         /* optional out, one F32; not with NONE */
  stepfuse_tensor token_loss;   /* optional out [...] F32 */
  stepfuse_scalar dloss;        /* default 1 */
  stepfuse_tensor dx;           /* optional out, like x */
  stepfuse_tensor dweight;      /* optional out [vocab, hidden] parameter */
  stepfuse_flag accumulate;     /* add to dweight */
} stepfuse_linear_jsd_forward_args;

stepfuse_status stepfuse_linear_jsd_forward_init(stepfuse_linear_jsd_forward_args* args,
                                                 size_t size);
stepfuse_status stepfuse_linear_jsd_forward_workspace(stepfuse_backend backend,
                                                      const stepfuse_linear_jsd_forward_args* args,
                                                      stepfuse_workspace_size* size);
stepfuse_status stepfuse_linear_jsd_forward(const stepfuse_launch* launch,
                                            const stepfuse_linear_jsd_forward_args* args);

/* Makes the logits again and takes any upstream gradient. The fields from x to reduction are as in
 * the forward pass. */
typedef struct stepfuse_linear_jsd_backward_args {
  uint64_t struct_size;
  stepfuse_tensor x;
  stepfuse_tensor weight;
  stepfuse_tensor teacher_x;
  stepfuse_tensor teacher_weight;
  stepfuse_tensor row_mask;
  double beta;
  double temperature;
  stepfuse_reduction reduction;
  stepfuse_scalar dloss;       /* default 1 */
  stepfuse_tensor dtoken_loss; /* optional [...] float; NONE only */
  stepfuse_tensor dx;          /* optional out, like x */
  stepfuse_tensor dweight;     /* optional out [vocab, hidden] parameter */
  stepfuse_flag accumulate;    /* add to dweight */
} stepfuse_linear_jsd_backward_args;

stepfuse_status stepfuse_linear_jsd_backward_init(stepfuse_linear_jsd_backward_args* args,
                                                  size_t size);
stepfuse_status stepfuse_linear_jsd_backward_workspace(
    stepfuse_backend backend, const stepfuse_linear_jsd_backward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_linear_jsd_backward(const stepfuse_launch* launch,
                                             const stepfuse_linear_jsd_backward_args* args);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_DIVERGENCE_H */
