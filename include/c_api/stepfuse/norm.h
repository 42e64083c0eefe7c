/* Normalisation. core.h has the rules that all operators share, and modulation.h those of the
 * modulations (scale and shift) that make a norm adaptive (AdaLN). */
#ifndef STEPFUSE_NORM_H
#define STEPFUSE_NORM_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int64_t stepfuse_norm_rounding;
enum {
  STEPFUSE_NORM_ROUND_ONCE = 0, /* y = round(h * g), as PyTorch and Gemma do */
  STEPFUSE_NORM_ROUND_LLAMA = 1 /* y = round(round(h) * g), as Llama and Qwen do in transformers */
};

/* RMSNorm over the last dimension, with an optional residual add before it:
 *
 *   s = round(x + residual), or x      rstd = 1 / sqrt(mean(s^2) + eps)      h = s * rstd
 *   g = weight_offset + weight, or 1   y = h * g * (1 + scale) + shift */
typedef struct stepfuse_rms_norm_forward_args {
  uint64_t struct_size;
  stepfuse_tensor x;        /* [..., width] float */
  stepfuse_tensor weight;   /* optional [width] parameter */
  stepfuse_tensor residual; /* optional, like x */
  stepfuse_tensor y;        /* out, like x; may be x */
  stepfuse_tensor sum;      /* optional out, like x; needs residual; may be x or residual: s */
  stepfuse_tensor rstd;     /* optional out [...] F32: for the backward pass */
  double eps;               /* default 2^-23 */
  double weight_offset;     /* default 0; Gemma has 1 */
  stepfuse_norm_rounding rounding; /* default ONCE */
  stepfuse_tensor scale;           /* optional modulation */
  stepfuse_tensor shift;           /* optional modulation */
  stepfuse_tensor amax;            /* optional out, one F32: stepfuse_abs_max of y */
} stepfuse_rms_norm_forward_args;

stepfuse_status stepfuse_rms_norm_forward_init(stepfuse_rms_norm_forward_args* args, size_t size);
stepfuse_status stepfuse_rms_norm_forward_workspace(stepfuse_backend backend,
                                                    const stepfuse_rms_norm_forward_args* args,
                                                    stepfuse_workspace_size* size);
stepfuse_status stepfuse_rms_norm_forward(const stepfuse_launch* launch,
                                          const stepfuse_rms_norm_forward_args* args);

/*   e = dy * (1 + scale)      m = e * g      dx = rstd * (m - h * mean(m * h)) + dsum
 *   dweight = sum(e * h) over all rows; dscale = sum(dy * h * g) and dshift = sum(dy) over a sample
 *
 * With LLAMA rounding, dweight and dscale take the rounded h. After a residual add, dx is the
 * gradient of both x and residual. */
typedef struct stepfuse_rms_norm_backward_args {
  uint64_t struct_size;
  stepfuse_tensor dy;      /* like x */
  stepfuse_tensor x;       /* [..., width] float: the forward pass's s */
  stepfuse_tensor weight;  /* as in the forward pass */
  stepfuse_tensor rstd;    /* [...] F32 */
  stepfuse_tensor dsum;    /* optional, like x: the gradient that reaches s by other paths */
  stepfuse_tensor dx;      /* optional out, like x; may be dy or dsum */
  stepfuse_tensor dweight; /* optional out [width] parameter; needs weight */
  double weight_offset;
  stepfuse_norm_rounding rounding;
  stepfuse_flag accumulate; /* add to dweight */
  stepfuse_tensor scale;    /* as in the forward pass */
  stepfuse_tensor dscale;   /* optional out modulation; needs scale */
  stepfuse_tensor dshift;   /* optional out modulation */
} stepfuse_rms_norm_backward_args;

stepfuse_status stepfuse_rms_norm_backward_init(stepfuse_rms_norm_backward_args* args, size_t size);
stepfuse_status stepfuse_rms_norm_backward_workspace(stepfuse_backend backend,
                                                     const stepfuse_rms_norm_backward_args* args,
                                                     stepfuse_workspace_size* size);
stepfuse_status stepfuse_rms_norm_backward(const stepfuse_launch* launch,
                                           const stepfuse_rms_norm_backward_args* args);

/* LayerNorm over the last dimension:
 *
 *   rstd = 1 / sqrt(mean((x - mean)^2) + eps)      h = (x - mean) * rstd
 *   n = h * weight + bias                          y = n * (1 + scale) + shift */
typedef struct stepfuse_layer_norm_forward_args {
  uint64_t struct_size;
  stepfuse_tensor x;      /* [..., width] float */
  stepfuse_tensor weight; /* optional [width] parameter */
  stepfuse_tensor bias;   /* optional [width] parameter */
  stepfuse_tensor scale;  /* optional modulation */
  stepfuse_tensor shift;  /* optional modulation */
  stepfuse_tensor y;      /* out, like x; may be x */
  stepfuse_tensor mean;   /* optional out [...] F32: for the backward pass */
  stepfuse_tensor rstd;   /* optional out [...] F32: for the backward pass */
  double eps;             /* default 1e-5 */
} stepfuse_layer_norm_forward_args;

stepfuse_status stepfuse_layer_norm_forward_init(stepfuse_layer_norm_forward_args* args,
                                                 size_t size);
stepfuse_status stepfuse_layer_norm_forward_workspace(stepfuse_backend backend,
                                                      const stepfuse_layer_norm_forward_args* args,
                                                      stepfuse_workspace_size* size);
stepfuse_status stepfuse_layer_norm_forward(const stepfuse_launch* launch,
                                            const stepfuse_layer_norm_forward_args* args);

/*   e = dy * (1 + scale)      m = e * weight      dx = rstd * (m - mean(m) - h * mean(m * h))
 *   dweight = sum(e * h) and dbias = sum(e), over all rows
 *   dscale = sum(dy * n) and dshift = sum(dy), over a sample's rows */
typedef struct stepfuse_layer_norm_backward_args {
  uint64_t struct_size;
  stepfuse_tensor dy;       /* like x */
  stepfuse_tensor x;        /* [..., width] float */
  stepfuse_tensor weight;   /* as in the forward pass */
  stepfuse_tensor bias;     /* as in the forward pass: it matters only to dscale */
  stepfuse_tensor scale;    /* as in the forward pass */
  stepfuse_tensor mean;     /* [...] F32 */
  stepfuse_tensor rstd;     /* [...] F32 */
  stepfuse_tensor dx;       /* optional out, like x; may be dy */
  stepfuse_tensor dweight;  /* optional out [width] parameter; needs weight */
  stepfuse_tensor dbias;    /* optional out [width] parameter */
  stepfuse_tensor dscale;   /* optional out modulation; needs scale */
  stepfuse_tensor dshift;   /* optional out modulation */
  stepfuse_flag accumulate; /* add to dweight and dbias */
} stepfuse_layer_norm_backward_args;

stepfuse_status stepfuse_layer_norm_backward_init(stepfuse_layer_norm_backward_args* args,
                                                  size_t size);
stepfuse_status stepfuse_layer_norm_backward_workspace(
    stepfuse_backend backend, const stepfuse_layer_norm_backward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_layer_norm_backward(const stepfuse_launch* launch,
                                             const stepfuse_layer_norm_backward_args* args);

/* Group norm. The channels (at least one) fall into `groups` equal runs, and over one sample's run,
 * at all positions:
 *
 *   rstd = 1 / sqrt(mean((x - mean)^2) + eps)      h = (x - mean) * rstd      y = h * weight + bias
 *
 * x is [batch, channels, ...], of rank 2 or more. Its strides say the layout: within a sample it is
 * dense, with either the positions (channels first) or the channels (channels last) innermost. Any
 * batch stride works. The tensors that are like x share its layout. There are fewer than 2^31
 * positions, and fewer than 2^31 channels in the whole batch. Unless groups are small and channels
 * first, the CUDA workspace is at least 16 bytes (backward, always 8) for each channel of each
 * sample. */
typedef struct stepfuse_group_norm_forward_args {
  uint64_t struct_size;
  stepfuse_tensor x;      /* [batch, channels, ...] float */
  stepfuse_tensor weight; /* optional [channels] parameter */
  stepfuse_tensor bias;   /* optional [channels] parameter */
  stepfuse_tensor y;      /* out, like x; may be x */
  stepfuse_tensor mean;   /* optional out [batch, groups] F32: for the backward pass */
  stepfuse_tensor rstd;   /* optional out [batch, groups] F32: for the backward pass */
  int64_t groups;         /* divides channels; default 1 */
  double eps;             /* default 1e-5 */
} stepfuse_group_norm_forward_args;

stepfuse_status stepfuse_group_norm_forward_init(stepfuse_group_norm_forward_args* args,
                                                 size_t size);
stepfuse_status stepfuse_group_norm_forward_workspace(stepfuse_backend backend,
                                                      const stepfuse_group_norm_forward_args* args,
                                                      stepfuse_workspace_size* size);
stepfuse_status stepfuse_group_norm_forward(const stepfuse_launch* launch,
                                            const stepfuse_group_norm_forward_args* args);

/*   m = dy * weight      dx = rstd * (m - mean(m) - h * mean(m * h))
 *   dweight = sum(dy * h) and dbias = sum(dy), over the batch and the positions */
typedef struct stepfuse_group_norm_backward_args {
  uint64_t struct_size;
  stepfuse_tensor dy; /* like x */
  stepfuse_tensor x;
  stepfuse_tensor weight;
  stepfuse_tensor mean;    /* [batch, groups] F32 */
  stepfuse_tensor rstd;    /* [batch, groups] F32 */
  stepfuse_tensor dx;      /* optional out, like x; may be dy */
  stepfuse_tensor dweight; /* optional out [channels] parameter; needs weight */
  stepfuse_tensor dbias;   /* optional out [channels] parameter */
  int64_t groups;
  stepfuse_flag accumulate; /* add to dweight and dbias */
} stepfuse_group_norm_backward_args;

stepfuse_status stepfuse_group_norm_backward_init(stepfuse_group_norm_backward_args* args,
                                                  size_t size);
stepfuse_status stepfuse_group_norm_backward_workspace(
    stepfuse_backend backend, const stepfuse_group_norm_backward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_group_norm_backward(const stepfuse_launch* launch,
                                             const stepfuse_group_norm_backward_args* args);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_NORM_H */
