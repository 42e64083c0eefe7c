/* Losses. core.h has the rules that all operators share.
 *
 * Both cross-entropy operators compute, for a token with logits x, target t and token weight a:
 *
 *   z = softcap * tanh(x / softcap), or x      L = logsumexp(z)      w = class_weight, or all 1
 *   nll = (1 - e) w_t (L - z_t) + (e / vocab) sum_j w_j (L - z_j),   e = label_smoothing
 *   token_loss = a * (nll + z_loss_scale * L^2)
 *   loss = sum(a * nll) / Z + z_loss           z_loss = sum(a * z_loss_scale * L^2) / n
 *
 * For MEAN, n counts the kept tokens and Z sums their w_t, unless `denominator` replaces both.
 * Otherwise both are 1. A mean over no kept tokens, or over a denominator tensor that holds 0, is 0
 * and has zero gradients.
 *
 * A token whose target is ignore_index has token_loss 0, lse 0, prediction -1 and zero gradient.
 * Any other target outside [0, vocab) is invalid: it makes that token's loss and gradient NaN and
 * adds 1 to invalid_count, with no stray access. The other outputs of such a call mean nothing.
 *
 * Per-token tensors have the input's leading shape [...], at any one constant stride. A call takes
 * fewer than 2^31 tokens. Every output is optional. */
#ifndef STEPFUSE_LOSS_H
#define STEPFUSE_LOSS_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int64_t stepfuse_reduction;
enum {
  STEPFUSE_REDUCTION_MEAN = 0,
  STEPFUSE_REDUCTION_SUM = 1,
  STEPFUSE_REDUCTION_NONE = 2,     /* no total: cross-entropy's result is token_loss */
  STEPFUSE_REDUCTION_BATCHMEAN = 3 /* divergences only */
};

/* Cross-entropy of logits. Given dlogits, it also writes the gradient of dloss * loss (with NONE,
 * of dloss * sum(token_loss)) while each row is on chip. */
typedef struct stepfuse_cross_entropy_forward_args {
  uint64_t struct_size;
  stepfuse_tensor logits;       /* [..., vocab] float */
  stepfuse_tensor target;       /* [...] index; below vocab: or ignore_index */
  stepfuse_tensor class_weight; /* optional [vocab] parameter */
  stepfuse_tensor token_weight; /* optional [...] float: not counted in Z or n */
  int64_t ignore_index;         /* default -100 */
  double label_smoothing;       /* in [0, 1]; default 0 */
  double z_loss_scale;          /* default 0 */
  double softcap;               /* default 0, which means no cap */
  stepfuse_reduction reduction; /* default MEAN; not BATCHMEAN */
  stepfuse_scalar denominator;  /* MEAN only; default 0, which means Z and n */
  stepfuse_tensor loss;         /* optional out, one F32; not with NONE */
  stepfuse_tensor z_loss;       /* optional out, one F32; not with NONE */
  stepfuse_tensor token_loss;   /* optional out [...] F32 */
  stepfuse_tensor lse;          /* optional out [...] F32: L, for the backward pass */
  stepfuse_tensor prediction;   /* optional out [...] index: argmax z, the lowest on a tie */
  /* optional in and out, one I32: added to, so one can serve a step */
  stepfuse_tensor invalid_count;
  stepfuse_scalar dloss;   /* default 1 */
  stepfuse_tensor dlogits; /* optional out, like logits; may be logits */
} stepfuse_cross_entropy_forward_args;

stepfuse_status stepfuse_cross_entropy_forward_init(stepfuse_cross_entropy_forward_args* args,
                                                    size_t size);
stepfuse_status stepfuse_cross_entropy_forward_workspace(
    stepfuse_backend backend, const stepfuse_cross_entropy_forward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_cross_entropy_forward(const stepfuse_launch* launch,
                                               const stepfuse_cross_entropy_forward_args* args);

/* The gradient from the saved lse. Each token's is multiplied by dloss and by its dtoken_loss. The
 * fields from logits to denominator are as in the forward pass. */
typedef struct stepfuse_cross_entropy_backward_args {
  uint64_t struct_size;
  stepfuse_tensor logits;
  stepfuse_tensor target;
  stepfuse_tensor class_weight;
  stepfuse_tensor token_weight;
  int64_t ignore_index;
  double label_smoothing;
  double z_loss_scale;
  double softcap;
  stepfuse_reduction reduction;
  stepfuse_scalar denominator;
  stepfuse_tensor lse;         /* [...] F32 */
  stepfuse_scalar dloss;       /* default 1 */
  stepfuse_tensor dtoken_loss; /* optional [...] float; NONE only */
  stepfuse_tensor dlogits;     /* optional out, like logits; may be logits */
} stepfuse_cross_entropy_backward_args;

stepfuse_status stepfuse_cross_entropy_backward_init(stepfuse_cross_entropy_backward_args* args,
                                                     size_t size);
stepfuse_status stepfuse_cross_entropy_backward_workspace(
    stepfuse_backend backend, const stepfuse_cross_entropy_backward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_cross_entropy_backward(const stepfuse_launch* launch,
                                                const stepfuse_cross_entropy_backward_args* args);

/* Cross-entropy of the logits round(x weight^T) + bias, made a piece at a time in the workspace.
 * Given dx, dweight or dbias, it writes the gradients too, in one pass of three GEMMs. Use that
 * form when dloss is known beforehand; otherwise call the backward operator.
 *
 * The workspace picks the plan. With room, tokens go in the largest chunks that fit. A 16-bit
 * dweight is rounded once a chunk and at most 8 times: where chunks would be more, it is summed in
 * fp32 in the workspace, or the vocabulary is walked instead at the price of a fourth GEMM. Logits
 * and their gradients are rounded to T. An F32 weight beside a 16-bit x is rounded to T in the
 * workspace. Rows of x, weight and their gradients must not overlap (no stride 0).
 *
 * The fields that stepfuse_cross_entropy_forward_args has too mean the same here. */
typedef struct stepfuse_linear_cross_entropy_forward_args {
  uint64_t struct_size;
  stepfuse_tensor x;      /* [..., hidden] float */
  stepfuse_tensor weight; /* [vocab, hidden] parameter */
  stepfuse_tensor bias;   /* optional [vocab] parameter */
  stepfuse_tensor target;
  stepfuse_tensor class_weight;
  stepfuse_tensor token_weight;
  int64_t ignore_index;
  double label_smoothing;
  double z_loss_scale;
  double softcap;
  stepfuse_reduction reduction;
  stepfuse_scalar denominator;
  /* An upper bound on the tokens that are not ignored. They are packed on the device and no GEMM
   * work goes to the rest. If more are kept, the last of them are invalid; default -1, which means
   * no bound */
  int64_t max_kept_tokens;
  stepfuse_tensor loss;          /* optional out, one F32; not with NONE */
  stepfuse_tensor z_loss;        /* optional out, one F32; not with NONE */
  stepfuse_tensor token_loss;    /* optional out [...] F32 */
  stepfuse_tensor lse;           /* optional out [...] F32: L */
  stepfuse_tensor prediction;    /* optional out [...] index: argmax z, the lowest on a tie */
  stepfuse_tensor invalid_count; /* optional in and out, one I32: added to */
  stepfuse_scalar dloss;
  stepfuse_tensor dx;       /* optional out, like x */
  stepfuse_tensor dweight;  /* optional out [vocab, hidden] parameter */
  stepfuse_tensor dbias;    /* optional out [vocab] parameter; needs bias */
  stepfuse_flag accumulate; /* add to dweight and dbias */
  /* Makes dweight as stepfuse_int8_linear_backward does. The other results are as without it, for
   * the same plan. The workspace holds an INT8 copy of each piece */
  stepfuse_flag int8_dweight;
} stepfuse_linear_cross_entropy_forward_args;

stepfuse_status stepfuse_linear_cross_entropy_forward_init(
    stepfuse_linear_cross_entropy_forward_args* args, size_t size);
stepfuse_status stepfuse_linear_cross_entropy_forward_workspace(
    stepfuse_backend backend, const stepfuse_linear_cross_entropy_forward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_linear_cross_entropy_forward(
    const stepfuse_launch* launch, const stepfuse_linear_cross_entropy_forward_args* args);

/* Makes the logits and L again, and takes any upstream gradient. The fields are those of the
 * linear forward pass and of stepfuse_cross_entropy_backward_args. */
typedef struct stepfuse_linear_cross_entropy_backward_args {
  uint64_t struct_size;
  stepfuse_tensor x;
  stepfuse_tensor weight;
  stepfuse_tensor bias;
  stepfuse_tensor target;
  stepfuse_tensor class_weight;
  stepfuse_tensor token_weight;
  int64_t ignore_index;
  double label_smoothing;
  double z_loss_scale;
  double softcap;
  stepfuse_reduction reduction;
  stepfuse_scalar denominator;
  int64_t max_kept_tokens;
  stepfuse_tensor lse; /* optional [...] F32: not read */
  stepfuse_scalar dloss;
  stepfuse_tensor dtoken_loss;
  stepfuse_tensor dx;      /* optional out, like x */
  stepfuse_tensor dweight; /* optional out [vocab, hidden] parameter */
  stepfuse_tensor dbias;   /* optional out [vocab] parameter; needs bias */
  stepfuse_flag accumulate;
} stepfuse_linear_cross_entropy_backward_args;

stepfuse_status stepfuse_linear_cross_entropy_backward_init(
    stepfuse_linear_cross_entropy_backward_args* args, size_t size);
stepfuse_status stepfuse_linear_cross_entropy_backward_workspace(
    stepfuse_backend backend, const stepfuse_linear_cross_entropy_backward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_linear_cross_entropy_backward(
    const stepfuse_launch* launch, const stepfuse_linear_cross_entropy_backward_args* args);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_LOSS_H */
