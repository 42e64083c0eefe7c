/* Element-by-element operators. core.h has the rules that all operators share, but these take any
 * strides at any rank. Shapes must be equal; stride 0 broadcasts an input.
 *
 * Random bits are a hash of (seed, first_index + i), where i counts the output's elements in
 * row-major order. A tensor therefore gets the same bits whole or in pieces, on any device. */
#ifndef STEPFUSE_ELEMENTWISE_H
#define STEPFUSE_ELEMENTWISE_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* out = x: bit for bit at the same dtype, and rounded between two float dtypes. */
typedef struct stepfuse_copy_args {
  uint64_t struct_size;
  stepfuse_tensor x;   /* [...] of any dtype */
  stepfuse_tensor out; /* out [...] of any dtype; may be x */
} stepfuse_copy_args;

stepfuse_status stepfuse_copy_init(stepfuse_copy_args* args, size_t size);
stepfuse_status stepfuse_copy_workspace(stepfuse_backend backend, const stepfuse_copy_args* args,
                                        stepfuse_workspace_size* size);
stepfuse_status stepfuse_copy(const stepfuse_launch* launch, const stepfuse_copy_args* args);

/* out = alpha * x + beta * y, or alpha * x. Each tensor has its own float dtype. */
typedef struct stepfuse_scale_add_args {
  uint64_t struct_size;
  stepfuse_tensor x;                 /* [...] float */
  stepfuse_tensor y;                 /* optional [...] float */
  stepfuse_tensor out;               /* out [...] float; may be x or y */
  stepfuse_scalar alpha;             /* default 1 */
  stepfuse_scalar beta;              /* default 1 */
  stepfuse_flag stochastic_rounding; /* without bias, so small terms add up; out must be BF16 */
  uint64_t seed;                     /* of the random bits */
  uint64_t first_index;              /* where the output starts in the random bits */
} stepfuse_scale_add_args;

stepfuse_status stepfuse_scale_add_init(stepfuse_scale_add_args* args, size_t size);
stepfuse_status stepfuse_scale_add_workspace(stepfuse_backend backend,
                                             const stepfuse_scale_add_args* args,
                                             stepfuse_workspace_size* size);
stepfuse_status stepfuse_scale_add(const stepfuse_launch* launch,
                                   const stepfuse_scale_add_args* args);

typedef int64_t stepfuse_distribution;
enum {
  STEPFUSE_DISTRIBUTION_CONSTANT = 0, /* the draw is 0 */
  STEPFUSE_DISTRIBUTION_UNIFORM = 1,  /* in [0, 1) */
  STEPFUSE_DISTRIBUTION_NORMAL = 2    /* mean 0, variance 1 */
};

/* out = shift + scale * draw. The back ends agree to fp32 rounding. */
typedef struct stepfuse_fill_args {
  uint64_t struct_size;
  stepfuse_tensor out; /* out [...] float: with CONSTANT, an integer dtype too, if it holds shift */
  stepfuse_distribution distribution; /* default CONSTANT */
  double shift;                       /* default 0 */
  double scale;                       /* default 1 */
  uint64_t seed;
  uint64_t first_index;
} stepfuse_fill_args;

stepfuse_status stepfuse_fill_init(stepfuse_fill_args* args, size_t size);
stepfuse_status stepfuse_fill_workspace(stepfuse_backend backend, const stepfuse_fill_args* args,
                                        stepfuse_workspace_size* size);
stepfuse_status stepfuse_fill(const stepfuse_launch* launch, const stepfuse_fill_args* args);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_ELEMENTWISE_H */
