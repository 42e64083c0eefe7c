/* Linear layers with a frozen weight and LoRA adapters. core.h has the rules that all operators
 * share.
 *
 *   projected = x a^T      y = x weight^T + scaling * projected b^T + bias + addend
 *
 * a and scaling * b are rounded to the dtype of projected before they are used.
 *
 * The weight may be up to three layers that share x, stacked, such as q, k and v. second_start and
 * third_start are then the outputs at which the later ones begin. Each layer has an adapter of its
 * own, all of one rank, unless its bit is set in `unadapted`. a and b stack those that exist, so
 * `ranks` is their number times the rank, and `adapted` is the sum of their layers' outputs. The
 * rank is at most 4,096.
 *
 * With dropout, the adapters read another input than the weight does. The caller then multiplies
 * that by a^T and passes the result as `projection`, and takes its gradient from `dprojected`. */
#ifndef STEPFUSE_LORA_H
#define STEPFUSE_LORA_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* On Hopper, a BF16 layer's update is part of the weight's product, if y is large enough to fill
 * the GPU, outputs is a multiple of 32, and every row starts on 16 bytes. Otherwise it is a product
 * of its own, which is rounded to T together with the bias and the addend. */
typedef struct stepfuse_lora_linear_forward_args {
  uint64_t struct_size;
  stepfuse_tensor x;          /* [rows, inputs] float */
  stepfuse_tensor weight;     /* [outputs, inputs] T */
  stepfuse_tensor a;          /* [ranks, inputs] float */
  stepfuse_tensor b;          /* [adapted, rank] float */
  stepfuse_tensor bias;       /* optional [outputs] T */
  stepfuse_tensor addend;     /* optional, like y */
  stepfuse_tensor y;          /* out [rows, outputs] T; may be addend */
  stepfuse_tensor projected;  /* out [rows, ranks] T */
  double scaling;             /* default 1; PEFT's is alpha / rank */
  int64_t second_start;       /* default 0, which means that there is one layer */
  int64_t third_start;        /* default 0, which means that there are fewer than three */
  int64_t unadapted;          /* 1, 2 and 4 stand for the three layers */
  stepfuse_tensor projection; /* optional [rows, ranks] float: takes the place of x a^T */
} stepfuse_lora_linear_forward_args;

stepfuse_status stepfuse_lora_linear_forward_init(stepfuse_lora_linear_forward_args* args,
                                                  size_t size);
stepfuse_status stepfuse_lora_linear_forward_workspace(
    stepfuse_backend backend, const stepfuse_lora_linear_forward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_lora_linear_forward(const stepfuse_launch* launch,
                                             const stepfuse_lora_linear_forward_args* args);

/*   dprojected = scaling * dy b, rounded as projected is      dx = dy weight + dprojected a + dsum
 *   da = dprojected^T x      db = scaling * dy^T projected
 *
 * The update is part of the weight's product as in the forward pass, with dx for y. */
typedef struct stepfuse_lora_linear_backward_args {
  uint64_t struct_size;
  stepfuse_tensor dy;        /* [rows, outputs] float */
  stepfuse_tensor x;         /* [rows, inputs] T; needed only for da */
  stepfuse_tensor weight;    /* as in the forward pass */
  stepfuse_tensor a;         /* as in the forward pass */
  stepfuse_tensor b;         /* as in the forward pass */
  stepfuse_tensor projected; /* [rows, ranks] T; needed only for db */
  stepfuse_tensor dsum;      /* optional, like dx: the gradient that reaches x by other paths */
  stepfuse_tensor dx;        /* optional out [rows, inputs] T; may be dsum */
  stepfuse_tensor da;        /* optional out, like a */
  stepfuse_tensor db;        /* optional out, like b */
  stepfuse_flag accumulate;  /* add to da and db */
  double scaling;
  int64_t second_start;
  int64_t third_start;
  int64_t unadapted;
  stepfuse_tensor dprojected; /* optional out [rows, ranks] T: dx then lacks its term */
} stepfuse_lora_linear_backward_args;

stepfuse_status stepfuse_lora_linear_backward_init(stepfuse_lora_linear_backward_args* args,
                                                   size_t size);
stepfuse_status stepfuse_lora_linear_backward_workspace(
    stepfuse_backend backend, const stepfuse_lora_linear_backward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_lora_linear_backward(const stepfuse_launch* launch,
                                              const stepfuse_lora_linear_backward_args* args);

/* The same layer on a weight that is kept in INT8. x and the weight are given as int8.h's operators
 * quantise them, with no balance. The adapters read x from q too, and are rounded after they have
 * been rotated to match. The update is always part of the weight's product. */
typedef struct stepfuse_int8_lora_linear_forward_args {
  uint64_t struct_size;
  stepfuse_tensor q;            /* [rows, padded inputs] I8 */
  stepfuse_tensor scale;        /* [rows] F32 */
  stepfuse_tensor weight_q;     /* [outputs, padded inputs] I8 */
  stepfuse_tensor weight_scale; /* [outputs] F32 */
  stepfuse_tensor a;            /* [ranks, inputs] float */
  stepfuse_tensor b;            /* [adapted, rank] float */
  stepfuse_tensor bias;         /* optional [outputs] float */
  stepfuse_tensor addend;       /* optional, like y */
  stepfuse_tensor y;            /* out [rows, outputs] float; may be addend */
  stepfuse_tensor projected;    /* out [rows, ranks] BF16 */
  double scaling;
  int64_t second_start;
  int64_t third_start;
  int64_t unadapted;
  stepfuse_tensor projection; /* optional [rows, ranks] float: takes the place of x a^T */
} stepfuse_int8_lora_linear_forward_args;

stepfuse_status stepfuse_int8_lora_linear_forward_init(stepfuse_int8_lora_linear_forward_args* args,
                                                       size_t size);
stepfuse_status stepfuse_int8_lora_linear_forward_workspace(
    stepfuse_backend backend, const stepfuse_int8_lora_linear_forward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_int8_lora_linear_forward(
    const stepfuse_launch* launch, const stepfuse_int8_lora_linear_forward_args* args);

/* q and scale are dy, and x_q and x_scale the forward pass's q and scale. weight_transposed and
 * weight_scale are the weight's q_transposed and scale_transposed. To make those from weight_q
 * alone, give stepfuse_int8_quantize the first `inputs` columns of stepfuse_conv_rot_dequantize's
 * result. In da and db, the thin factor is rounded to BF16 after it has taken the rows' scales. */
typedef struct stepfuse_int8_lora_linear_backward_args {
  uint64_t struct_size;
  stepfuse_tensor q;                 /* [rows, padded outputs] I8 */
  stepfuse_tensor scale;             /* [rows] F32 */
  stepfuse_tensor x_q;               /* [rows, padded inputs] I8; needed only for da */
  stepfuse_tensor x_scale;           /* [rows] F32; needed only for da */
  stepfuse_tensor weight_transposed; /* [inputs, padded outputs] I8; needed only for dx */
  stepfuse_tensor weight_scale;      /* [inputs] F32; needed only for dx */
  stepfuse_tensor a;                 /* as in the forward pass */
  stepfuse_tensor b;                 /* as in the forward pass */
  stepfuse_tensor projected;         /* [rows, ranks] BF16; needed only for db */
  stepfuse_tensor dsum;     /* optional, like dx: the gradient that reaches x by other paths */
  stepfuse_tensor dx;       /* optional out [rows, inputs] float; may be dsum */
  stepfuse_tensor da;       /* optional out, like a */
  stepfuse_tensor db;       /* optional out, like b */
  stepfuse_flag accumulate; /* add to da and db */
  double scaling;
  int64_t second_start;
  int64_t third_start;
  int64_t unadapted;
  stepfuse_tensor dprojected; /* optional out [rows, ranks] BF16: dx then lacks its term */
} stepfuse_int8_lora_linear_backward_args;

stepfuse_status stepfuse_int8_lora_linear_backward_init(
    stepfuse_int8_lora_linear_backward_args* args, size_t size);
stepfuse_status stepfuse_int8_lora_linear_backward_workspace(
    stepfuse_backend backend, const stepfuse_int8_lora_linear_backward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_int8_lora_linear_backward(
    const stepfuse_launch* launch, const stepfuse_int8_lora_linear_backward_args* args);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_LORA_H */
