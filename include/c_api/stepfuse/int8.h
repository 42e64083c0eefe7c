/* INT8 matrix products and linear layers. core.h has the rules that all operators share.
 *
 * A product's operands are both rotated along the summed axis, which spreads their outliers and
 * cancels in the sum. A row is padded with zeros to a multiple of 256 ("padded" in the comments
 * below) and rounded to BF16. Each run of 256 goes through the stages that quantize.h describes,
 * with s = 1 and 16, a rounding to BF16, then s = 4 and 64. With v the result:
 *
 *   scale = max(max |v|, 2^-100) / 127      q = v / scale, to the nearest integer
 *
 * If a row or its rotation holds a NaN or an infinity, its scale is NaN and its q means nothing.
 * The back ends add in different orders, so they can rarely differ by 1 in q, or by 1% in a scale.
 *
 * Tensor cores sum only along rows, so a sum down columns takes q_transposed, which is the
 * matrix's transpose quantised in the same way. Each row of an I8 matrix starts on 16 bytes.
 *
 * balance evens out the columns before q is made. It is sqrt(scale_transposed), or 1 where that is
 * NaN. If it is asked for, q stands for x / balance, and the linear layer multiplies its weight to
 * match. x is rounded to BF16 before that too, and the weight is not. Each row's q then depends a
 * little on the other rows. */
#ifndef STEPFUSE_INT8_H
#define STEPFUSE_INT8_H

#include "core.h"
#include "norm.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Rotates and quantises a matrix along its rows, its columns or both. */
typedef struct stepfuse_int8_quantize_args {
  uint64_t struct_size;
  stepfuse_tensor x;            /* [rows, width] float */
  stepfuse_tensor q;            /* optional out [rows, padded width] I8; needs scale */
  stepfuse_tensor scale;        /* optional out [rows] F32; needs q */
  stepfuse_tensor balance;      /* optional out [width] F32 */
  stepfuse_tensor q_transposed; /* optional out [width, padded rows] I8; needs scale_transposed */
  stepfuse_tensor scale_transposed; /* optional out [width] F32; needs q_transposed */
} stepfuse_int8_quantize_args;

stepfuse_status stepfuse_int8_quantize_init(stepfuse_int8_quantize_args* args, size_t size);
stepfuse_status stepfuse_int8_quantize_workspace(stepfuse_backend backend,
                                                 const stepfuse_int8_quantize_args* args,
                                                 stepfuse_workspace_size* size);
stepfuse_status stepfuse_int8_quantize(const stepfuse_launch* launch,
                                       const stepfuse_int8_quantize_args* args);

/* stepfuse_int8_quantize of RMSNorm's y, which goes straight from fp32 to BF16 and is not stored.
 * stepfuse_rms_norm_backward is its backward pass. */
typedef struct stepfuse_int8_rms_norm_args {
  uint64_t struct_size;
  stepfuse_tensor x;            /* [rows, width] float */
  stepfuse_tensor weight;       /* [width] parameter */
  stepfuse_tensor q;            /* optional out [rows, padded width] I8; needs scale */
  stepfuse_tensor scale;        /* optional out [rows] F32; needs q */
  stepfuse_tensor balance;      /* optional out [width] F32 */
  stepfuse_tensor q_transposed; /* optional out [width, padded rows] I8; needs scale_transposed */
  stepfuse_tensor scale_transposed; /* optional out [width] F32; needs q_transposed */
  stepfuse_tensor rstd;             /* out [rows] F32 */
  double eps;                       /* default 2^-23 */
  double weight_offset;             /* default 0; Gemma has 1 */
  stepfuse_norm_rounding rounding;  /* default ONCE */
} stepfuse_int8_rms_norm_args;

stepfuse_status stepfuse_int8_rms_norm_init(stepfuse_int8_rms_norm_args* args, size_t size);
stepfuse_status stepfuse_int8_rms_norm_workspace(stepfuse_backend backend,
                                                 const stepfuse_int8_rms_norm_args* args,
                                                 stepfuse_workspace_size* size);
stepfuse_status stepfuse_int8_rms_norm(const stepfuse_launch* launch,
                                       const stepfuse_int8_rms_norm_args* args);

/* stepfuse_int8_quantize of SwiGLU's y = silu(gate) * up, which is not stored. */
typedef struct stepfuse_int8_swiglu_forward_args {
  uint64_t struct_size;
  stepfuse_tensor gate_up;      /* [rows, 2 * width] float: gate, then up */
  stepfuse_tensor q;            /* optional out [rows, padded width] I8; needs scale */
  stepfuse_tensor scale;        /* optional out [rows] F32; needs q */
  stepfuse_tensor balance;      /* optional out [width] F32 */
  stepfuse_tensor q_transposed; /* optional out [width, padded rows] I8; needs scale_transposed */
  stepfuse_tensor scale_transposed; /* optional out [width] F32; needs q_transposed */
} stepfuse_int8_swiglu_forward_args;

stepfuse_status stepfuse_int8_swiglu_forward_init(stepfuse_int8_swiglu_forward_args* args,
                                                  size_t size);
stepfuse_status stepfuse_int8_swiglu_forward_workspace(
    stepfuse_backend backend, const stepfuse_int8_swiglu_forward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_int8_swiglu_forward(const stepfuse_launch* launch,
                                             const stepfuse_int8_swiglu_forward_args* args);

/* stepfuse_int8_quantize of SwiGLU's dgate_up, which is not stored. It can also make the forward
 * pass's q_transposed, for the weight gradient of the layer that reads y. */
typedef struct stepfuse_int8_swiglu_backward_args {
  uint64_t struct_size;
  stepfuse_tensor dy;      /* [rows, width] T */
  stepfuse_tensor gate_up; /* as in the forward pass */
  stepfuse_tensor q;       /* optional out [rows, padded 2 * width] I8; needs scale */
  stepfuse_tensor scale;   /* optional out [rows] F32; needs q */
  stepfuse_tensor balance; /* optional out [2 * width] F32 */
  /* optional out [2 * width, padded rows] I8; needs scale_transposed */
  stepfuse_tensor q_transposed;
  stepfuse_tensor scale_transposed; /* optional out [2 * width] F32; needs q_transposed */
  stepfuse_tensor y_transposed;     /* optional out [width, padded rows] I8; needs y_scale */
  stepfuse_tensor y_scale;          /* optional out [width] F32; needs y_transposed */
} stepfuse_int8_swiglu_backward_args;

stepfuse_status stepfuse_int8_swiglu_backward_init(stepfuse_int8_swiglu_backward_args* args,
                                                   size_t size);
stepfuse_status stepfuse_int8_swiglu_backward_workspace(
    stepfuse_backend backend, const stepfuse_int8_swiglu_backward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_int8_swiglu_backward(const stepfuse_launch* launch,
                                              const stepfuse_int8_swiglu_backward_args* args);

/* out[i, j] = a_scale[i] * b_scale[j] * sum(a[i] * b[j]) + bias[j] + addend[i, j]. The sum is
 * exact. So that it stays within 32 bits, a longer k is cut into pieces of 130,816, and out is
 * rounded after each.
 *
 * k is a multiple of 16. A matrix's rows do not overlap, and those of a and b start on 16 bytes. On
 * Hopper it is fastest if n is a multiple of 32, and b_scale and the rows of out and addend start
 * on 16 bytes too. */
typedef struct stepfuse_int8_matmul_args {
  uint64_t struct_size;
  stepfuse_tensor a;       /* [m, k] I8 */
  stepfuse_tensor b;       /* [n, k] I8 */
  stepfuse_tensor a_scale; /* [m] F32 */
  stepfuse_tensor b_scale; /* [n] F32 */
  stepfuse_tensor bias;    /* optional [n] float */
  stepfuse_tensor addend;  /* optional, like out */
  stepfuse_tensor out;     /* out [m, n] float; may be addend: to accumulate */
} stepfuse_int8_matmul_args;

stepfuse_status stepfuse_int8_matmul_init(stepfuse_int8_matmul_args* args, size_t size);
stepfuse_status stepfuse_int8_matmul_workspace(stepfuse_backend backend,
                                               const stepfuse_int8_matmul_args* args,
                                               stepfuse_workspace_size* size);
stepfuse_status stepfuse_int8_matmul(const stepfuse_launch* launch,
                                     const stepfuse_int8_matmul_args* args);

/* y = x weight^T + bias + addend, where x is given as one of the operators above quantised it. The
 * weight is quantised in the workspace. */
typedef struct stepfuse_int8_linear_forward_args {
  uint64_t struct_size;
  stepfuse_tensor q;        /* [rows, padded inputs] I8 */
  stepfuse_tensor scale;    /* [rows] F32 */
  stepfuse_tensor balance;  /* optional [inputs] F32: given exactly if unbalanced is not set */
  stepfuse_tensor weight;   /* [outputs, inputs] float */
  stepfuse_tensor bias;     /* optional [outputs] float */
  stepfuse_tensor addend;   /* optional, like y */
  stepfuse_tensor y;        /* out [rows, outputs] float; may be addend */
  stepfuse_flag unbalanced; /* q was made with no balance, which is faster. Gradients need none */
} stepfuse_int8_linear_forward_args;

stepfuse_status stepfuse_int8_linear_forward_init(stepfuse_int8_linear_forward_args* args,
                                                  size_t size);
stepfuse_status stepfuse_int8_linear_forward_workspace(
    stepfuse_backend backend, const stepfuse_int8_linear_forward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_int8_linear_forward(const stepfuse_launch* launch,
                                             const stepfuse_int8_linear_forward_args* args);

/*   dx = dy weight + dsum      dweight = dy^T x
 *
 * The first five tensors are dy, quantised. x_transposed and x_scale are x's q_transposed and
 * scale_transposed. The bias's gradient is the sum of dy's rows, as stepfuse_modulate_backward
 * gives it in dshift. dweight_norm is the L2 norm of dweight before it is rounded, which saves
 * reading it again to clip the gradient. It is refused with an F16 dweight, which can overflow. */
typedef struct stepfuse_int8_linear_backward_args {
  uint64_t struct_size;
  stepfuse_tensor q;            /* [rows, padded outputs] I8 */
  stepfuse_tensor scale;        /* [rows] F32 */
  stepfuse_tensor balance;      /* optional [outputs] F32: given exactly if unbalanced is not set */
  stepfuse_tensor q_transposed; /* [outputs, padded rows] I8; needed only for dweight */
  stepfuse_tensor scale_transposed; /* [outputs] F32; needed only for dweight */
  stepfuse_tensor x_transposed;     /* [inputs, padded rows] I8; needed only for dweight */
  stepfuse_tensor x_scale;          /* [inputs] F32; needed only for dweight */
  stepfuse_tensor weight;           /* as in the forward pass */
  stepfuse_tensor dsum;         /* optional, like dx: the gradient that reaches x by other paths */
  stepfuse_tensor dx;           /* optional out [rows, inputs] float; may be dsum */
  stepfuse_tensor dweight;      /* optional out [outputs, inputs] float */
  stepfuse_flag accumulate;     /* add to dweight */
  stepfuse_tensor dweight_norm; /* optional out, one F32; needs dweight */
  stepfuse_flag unbalanced;     /* as in the forward pass */
} stepfuse_int8_linear_backward_args;

stepfuse_status stepfuse_int8_linear_backward_init(stepfuse_int8_linear_backward_args* args,
                                                   size_t size);
stepfuse_status stepfuse_int8_linear_backward_workspace(
    stepfuse_backend backend, const stepfuse_int8_linear_backward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_int8_linear_backward(const stepfuse_launch* launch,
                                              const stepfuse_int8_linear_backward_args* args);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_INT8_H */
