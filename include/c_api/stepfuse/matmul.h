/* Matrix products. core.h has the rules that all operators share. */
#ifndef STEPFUSE_MATMUL_H
#define STEPFUSE_MATMUL_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* out = alpha * a b + beta * addend, summed in fp32. F32 inputs get full fp32, never TF32. The
 * backward pass is two more calls: da = dout b^T and db = a^T dout.
 *
 * All tensors have one rank, from 2 up, and the same leading (batch) shape, with any batch strides;
 * stride 0 repeats an input. In a and b, either of the last two dimensions has stride 1, so a
 * transposed view needs no copy. In out and addend the last one has. A matrix's rows must not
 * overlap, and each of m, n, k and the row strides is below 2^31.
 *
 * Adding in place to a 16-bit result, the CUDA back end may take a beta of 1 as 1 + 2^-23. That is
 * within the error of the fp32 sum, but can decide an exact tie. */
typedef struct stepfuse_matmul_args {
  uint64_t struct_size;
  stepfuse_tensor a;         /* [..., m, k] float */
  stepfuse_tensor b;         /* [..., k, n] T */
  stepfuse_tensor addend;    /* optional, like out */
  stepfuse_tensor out;       /* out [..., m, n] T or F32; may be addend: to accumulate */
  stepfuse_flag transpose_a; /* a is given as [..., k, m] */
  stepfuse_flag transpose_b; /* b is given as [..., n, k], as a linear layer's weight is */
  double alpha;              /* default 1 */
  double beta;               /* default 1; at 0 the addend is not read */
} stepfuse_matmul_args;

stepfuse_status stepfuse_matmul_init(stepfuse_matmul_args* args, size_t size);
stepfuse_status stepfuse_matmul_workspace(stepfuse_backend backend,
                                          const stepfuse_matmul_args* args,
                                          stepfuse_workspace_size* size);
stepfuse_status stepfuse_matmul(const stepfuse_launch* launch, const stepfuse_matmul_args* args);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_MATMUL_H */
