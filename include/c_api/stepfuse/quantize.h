/* Quantisation. core.h has the rules that all operators share.
 *
 * ConvRot256 spreads outliers before a row is quantised. Each run of 256 columns goes through four
 * stages in fp32, with s = 1, 4, 16 and 64 in that order. A stage replaces the (a, b, c, d) at
 * columns i, i + s, i + 2s and i + 3s, for each i where i / s is a multiple of 4, by half of
 *
 *   ((a + b) + c) - d      ((a + b) - c) + d      ((a - b) + c) + d      ((-a + b) + c) + d
 *
 * The rotation is orthogonal and its own inverse. Every step is one IEEE operation, denormals
 * included, so both back ends give the same bits for any input. Neither operator has a gradient. */
#ifndef STEPFUSE_QUANTIZE_H
#define STEPFUSE_QUANTIZE_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* With v the rotated row, and amax its largest magnitude that is not NaN (or 0):
 *
 *   scale = max(min(amax, T's largest finite value) * fp32(1 / 127), 1e-30)
 *   q = round(round(v) / round(scale)), taken to the nearest integer, ties to even
 *
 * where round is to T. q is clamped to [-128, 127], and NaN gives -128. A row of zeros gives q = 0,
 * except in F16, where round(scale) is 0 and so q is -128. */
typedef struct stepfuse_conv_rot_quantize_args {
  uint64_t struct_size;
  stepfuse_tensor x;     /* [..., width] float: width is a multiple of 256 */
  stepfuse_tensor q;     /* out [..., width] I8 */
  stepfuse_tensor scale; /* out [...] F32 */
} stepfuse_conv_rot_quantize_args;

stepfuse_status stepfuse_conv_rot_quantize_init(stepfuse_conv_rot_quantize_args* args, size_t size);
stepfuse_status stepfuse_conv_rot_quantize_workspace(stepfuse_backend backend,
                                                     const stepfuse_conv_rot_quantize_args* args,
                                                     stepfuse_workspace_size* size);
stepfuse_status stepfuse_conv_rot_quantize(const stepfuse_launch* launch,
                                           const stepfuse_conv_rot_quantize_args* args);

/* x = the rotation of q * scale. A NaN is stored with every bit set but the sign. */
typedef struct stepfuse_conv_rot_dequantize_args {
  uint64_t struct_size;
  stepfuse_tensor q;     /* [..., width] I8: width is a multiple of 256 */
  stepfuse_tensor scale; /* [...] F32 */
  stepfuse_tensor x;     /* out [..., width] float */
} stepfuse_conv_rot_dequantize_args;

stepfuse_status stepfuse_conv_rot_dequantize_init(stepfuse_conv_rot_dequantize_args* args,
                                                  size_t size);
stepfuse_status stepfuse_conv_rot_dequantize_workspace(
    stepfuse_backend backend, const stepfuse_conv_rot_dequantize_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_conv_rot_dequantize(const stepfuse_launch* launch,
                                             const stepfuse_conv_rot_dequantize_args* args);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_QUANTIZE_H */
