/* FlashNorm: RMSNorm and the linear layer after it, without storing the normalised input.
 *
 *   (x * rstd * g) weight^T = rstd * (x folded^T),   where folded = weight * g, column by column
 *
 * Fold once, for as long as the weights stay the same. core.h has the rules that all operators
 * share. */
#ifndef STEPFUSE_FLASH_NORM_H
#define STEPFUSE_FLASH_NORM_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* folded = weight * (weight_offset + norm_weight) */
typedef struct stepfuse_flash_norm_fold_forward_args {
  uint64_t struct_size;
  stepfuse_tensor weight;      /* [outputs, inputs] float */
  stepfuse_tensor norm_weight; /* [inputs] parameter */
  stepfuse_tensor folded;      /* out, like weight; may be weight */
  double weight_offset;        /* default 0; Gemma has 1 */
} stepfuse_flash_norm_fold_forward_args;

stepfuse_status stepfuse_flash_norm_fold_forward_init(stepfuse_flash_norm_fold_forward_args* args,
                                                      size_t size);
stepfuse_status stepfuse_flash_norm_fold_forward_workspace(
    stepfuse_backend backend, const stepfuse_flash_norm_fold_forward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_flash_norm_fold_forward(const stepfuse_launch* launch,
                                                 const stepfuse_flash_norm_fold_forward_args* args);

/*   dweight = dfolded * (weight_offset + norm_weight)
 *   dnorm_weight = sum over rows of dfolded * weight */
typedef struct stepfuse_flash_norm_fold_backward_args {
  uint64_t struct_size;
  stepfuse_tensor dfolded;      /* [outputs, inputs] float */
  stepfuse_tensor weight;       /* like dfolded; needed only for dnorm_weight */
  stepfuse_tensor norm_weight;  /* [inputs] parameter */
  stepfuse_tensor dweight;      /* optional out, like dfolded; may be dfolded */
  stepfuse_tensor dnorm_weight; /* optional out [inputs] parameter */
  double weight_offset;
  stepfuse_flag accumulate; /* add to dweight and dnorm_weight */
} stepfuse_flash_norm_fold_backward_args;

stepfuse_status stepfuse_flash_norm_fold_backward_init(stepfuse_flash_norm_fold_backward_args* args,
                                                       size_t size);
stepfuse_status stepfuse_flash_norm_fold_backward_workspace(
    stepfuse_backend backend, const stepfuse_flash_norm_fold_backward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_flash_norm_fold_backward(
    const stepfuse_launch* launch, const stepfuse_flash_norm_fold_backward_args* args);

/*   rstd = 1 / sqrt(mean(x^2) + eps)      y = rstd * (x weight^T) + bias
 *
 * In BF16 the product may be rounded before it is scaled. In F16, where it could overflow, it is
 * kept as F32 in the workspace, some rows at a time. There is at least one input, and the rows of a
 * matrix must not overlap (no stride 0). */
typedef struct stepfuse_flash_norm_linear_forward_args {
  uint64_t struct_size;
  stepfuse_tensor x;      /* [..., inputs] float */
  stepfuse_tensor weight; /* [outputs, inputs] T: folded */
  stepfuse_tensor bias;   /* optional [outputs] parameter */
  stepfuse_tensor y;      /* out [..., outputs] T */
  stepfuse_tensor rstd;   /* optional out [...] F32: for the backward pass */
  double eps;             /* default 2^-23 */
} stepfuse_flash_norm_linear_forward_args;

stepfuse_status stepfuse_flash_norm_linear_forward_init(
    stepfuse_flash_norm_linear_forward_args* args, size_t size);
stepfuse_status stepfuse_flash_norm_linear_forward_workspace(
    stepfuse_backend backend, const stepfuse_flash_norm_linear_forward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_flash_norm_linear_forward(
    const stepfuse_launch* launch, const stepfuse_flash_norm_linear_forward_args* args);

/*   h = x * rstd      m = dy weight      dx = rstd * (m - h * mean(m * h))
 *   dweight = dy^T round(h)      dbias = sum over rows of dy
 *
 * m is rounded to T. h is rebuilt in dx, or without dx in the workspace. */
typedef struct stepfuse_flash_norm_linear_backward_args {
  uint64_t struct_size;
  stepfuse_tensor dy;       /* [..., outputs] T */
  stepfuse_tensor x;        /* [..., inputs] float */
  stepfuse_tensor weight;   /* [outputs, inputs] T: folded */
  stepfuse_tensor rstd;     /* [...] F32 */
  stepfuse_tensor dx;       /* optional out, like x */
  stepfuse_tensor dweight;  /* optional out [outputs, inputs] parameter */
  stepfuse_tensor dbias;    /* optional out [outputs] parameter */
  stepfuse_flag accumulate; /* add to dweight and dbias */
} stepfuse_flash_norm_linear_backward_args;

stepfuse_status stepfuse_flash_norm_linear_backward_init(
    stepfuse_flash_norm_linear_backward_args* args, size_t size);
stepfuse_status stepfuse_flash_norm_linear_backward_workspace(
    stepfuse_backend backend, const stepfuse_flash_norm_linear_backward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_flash_norm_linear_backward(
    const stepfuse_launch* launch, const stepfuse_flash_norm_linear_backward_args* args);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_FLASH_NORM_H */
