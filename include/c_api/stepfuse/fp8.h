/* FP8 matrix products, with one scale for each tensor. core.h has the rules that all operators
 * share. "FP8" is E4M3 or E5M2, which no other operator takes but stepfuse_copy, bit for bit.
 *
 * A product takes two steps, neither of which reads a value on the host: quantise each operand, and
 * multiply. */
#ifndef STEPFUSE_FP8_H
#define STEPFUSE_FP8_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* amax = the largest magnitude in x: 0 if it is empty, and NaN if it holds one. */
typedef struct stepfuse_abs_max_args {
  uint64_t struct_size;
  stepfuse_tensor x;    /* [..., width] float */
  stepfuse_tensor amax; /* out, one F32 */
} stepfuse_abs_max_args;

stepfuse_status stepfuse_abs_max_init(stepfuse_abs_max_args* args, size_t size);
stepfuse_status stepfuse_abs_max_workspace(stepfuse_backend backend,
                                           const stepfuse_abs_max_args* args,
                                           stepfuse_workspace_size* size);
stepfuse_status stepfuse_abs_max(const stepfuse_launch* launch, const stepfuse_abs_max_args* args);

/* q = round(x / scale), to nearest even and saturating. scale is the least power of 2 (for E5M2, of
 * 16) from 2^-100 up at which amax fits the dtype, so dividing by it rounds nothing. If amax is not
 * finite, scale and q are NaN. Both back ends give the same bits.
 *
 * Without amax, the call reads x twice, to measure it and to quantise it. `guess` is a delayed
 * scale, such as the last step's: if it turns out to be right, x is read only once. It changes no
 * result, so it may hold anything, and 0 wastes the least time when nothing is known. */
typedef struct stepfuse_fp8_quantize_args {
  uint64_t struct_size;
  stepfuse_tensor x;            /* [rows, width] float */
  stepfuse_tensor amax;         /* optional, one F32: x's largest magnitude */
  stepfuse_tensor guess;        /* optional, one F32: not with amax */
  stepfuse_tensor q;            /* optional out [rows, width] FP8 */
  stepfuse_tensor q_transposed; /* optional out [width, rows] FP8: of q's dtype. Needed without q */
  stepfuse_tensor scale;        /* out, one F32; may be guess */
} stepfuse_fp8_quantize_args;

stepfuse_status stepfuse_fp8_quantize_init(stepfuse_fp8_quantize_args* args, size_t size);
stepfuse_status stepfuse_fp8_quantize_workspace(stepfuse_backend backend,
                                                const stepfuse_fp8_quantize_args* args,
                                                stepfuse_workspace_size* size);
stepfuse_status stepfuse_fp8_quantize(const stepfuse_launch* launch,
                                      const stepfuse_fp8_quantize_args* args);

/* stepfuse_fp8_quantize of SwiGLU's y = silu(gate) * up, which goes straight from fp32 to FP8. */
typedef struct stepfuse_fp8_swiglu_forward_args {
  uint64_t struct_size;
  stepfuse_tensor gate_up;      /* [rows, 2 * width] float: gate, then up */
  stepfuse_tensor guess;        /* optional, one F32 */
  stepfuse_tensor q;            /* optional out [rows, width] FP8 */
  stepfuse_tensor q_transposed; /* optional out [width, rows] FP8: of q's dtype. Needed without q */
  stepfuse_tensor scale;        /* out, one F32; may be guess */
} stepfuse_fp8_swiglu_forward_args;

stepfuse_status stepfuse_fp8_swiglu_forward_init(stepfuse_fp8_swiglu_forward_args* args,
                                                 size_t size);
stepfuse_status stepfuse_fp8_swiglu_forward_workspace(stepfuse_backend backend,
                                                      const stepfuse_fp8_swiglu_forward_args* args,
                                                      stepfuse_workspace_size* size);
stepfuse_status stepfuse_fp8_swiglu_forward(const stepfuse_launch* launch,
                                            const stepfuse_fp8_swiglu_forward_args* args);

/* stepfuse_fp8_quantize of SwiGLU's dgate_up. It can also rebuild y, for the weight gradient of the
 * layer that reads y. */
typedef struct stepfuse_fp8_swiglu_backward_args {
  uint64_t struct_size;
  stepfuse_tensor dy;           /* [rows, width] T */
  stepfuse_tensor gate_up;      /* as in the forward pass */
  stepfuse_tensor guess;        /* optional, one F32 */
  stepfuse_tensor y_scale;      /* optional, one F32: the forward pass's scale */
  stepfuse_tensor q;            /* optional out [rows, 2 * width] FP8 */
  stepfuse_tensor q_transposed; /* optional out [2 * width, rows] FP8: as in the forward pass */
  stepfuse_tensor scale;        /* out, one F32; may be guess */
  stepfuse_tensor y_transposed; /* optional out [width, rows] FP8; needs y_scale */
} stepfuse_fp8_swiglu_backward_args;

stepfuse_status stepfuse_fp8_swiglu_backward_init(stepfuse_fp8_swiglu_backward_args* args,
                                                  size_t size);
stepfuse_status stepfuse_fp8_swiglu_backward_workspace(
    stepfuse_backend backend, const stepfuse_fp8_swiglu_backward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_fp8_swiglu_backward(const stepfuse_launch* launch,
                                             const stepfuse_fp8_swiglu_backward_args* args);

/* out = a_scale * b_scale * a b^T + addend. Products are exact and are summed in fp32 on the CPU. A
 * GPU's tensor cores keep fewer bits: in each short run of a sum, or with fast_sums in all of it.
 *
 * n and k are multiples of 16, k is not 0, and a and b are not both E5M2. A matrix's rows do not
 * overlap, and each starts on 16 bytes. On CUDA it needs compute capability 8.9. */
typedef struct stepfuse_scaled_matmul_args {
  uint64_t struct_size;
  stepfuse_tensor a;       /* [m, k] FP8 */
  stepfuse_tensor b;       /* [n, k] FP8 */
  stepfuse_tensor a_scale; /* one F32 */
  stepfuse_tensor b_scale; /* one F32 */
  stepfuse_tensor addend;  /* optional, like out */
  stepfuse_tensor out;     /* out [m, n] float; may be addend: to accumulate */
  stepfuse_flag fast_sums; /* default 0 */
} stepfuse_scaled_matmul_args;

stepfuse_status stepfuse_scaled_matmul_init(stepfuse_scaled_matmul_args* args, size_t size);
stepfuse_status stepfuse_scaled_matmul_workspace(stepfuse_backend backend,
                                                 const stepfuse_scaled_matmul_args* args,
                                                 stepfuse_workspace_size* size);
stepfuse_status stepfuse_scaled_matmul(const stepfuse_launch* launch,
                                       const stepfuse_scaled_matmul_args* args);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_FP8_H */
