/* A gated MLP that keeps only its input. core.h has the rules that all operators share.
 *
 *   y = (activation(x gate_weight^T) * (x up_weight^T)) down_weight^T
 *
 * Rows go through in tiles whose intermediate results, each rounded to T, live in the workspace:
 * the largest equal tiles that fit, up to tile_rows. hidden and intermediate are at least 1, and
 * the rows of a matrix must not overlap (no stride 0). */
#ifndef STEPFUSE_MLP_H
#define STEPFUSE_MLP_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int64_t stepfuse_activation;
enum {
  STEPFUSE_ACTIVATION_SILU = 0,     /* SwiGLU */
  STEPFUSE_ACTIVATION_GELU = 1,     /* GeGLU */
  STEPFUSE_ACTIVATION_GELU_TANH = 2 /* GeGLU with the tanh approximation */
};

/* The forward pass saves nothing. */
typedef struct stepfuse_tiled_mlp_forward_args {
  uint64_t struct_size;
  stepfuse_tensor x;              /* [..., hidden] float */
  stepfuse_tensor gate_weight;    /* [intermediate, hidden] T */
  stepfuse_tensor up_weight;      /* like gate_weight */
  stepfuse_tensor down_weight;    /* [hidden, intermediate] T */
  stepfuse_tensor y;              /* out, like x; may be x */
  stepfuse_activation activation; /* default SILU */
  int64_t tile_rows;              /* default 0, which means the library's choice */
} stepfuse_tiled_mlp_forward_args;

stepfuse_status stepfuse_tiled_mlp_forward_init(stepfuse_tiled_mlp_forward_args* args, size_t size);
stepfuse_status stepfuse_tiled_mlp_forward_workspace(stepfuse_backend backend,
                                                     const stepfuse_tiled_mlp_forward_args* args,
                                                     stepfuse_workspace_size* size);
stepfuse_status stepfuse_tiled_mlp_forward(const stepfuse_launch* launch,
                                           const stepfuse_tiled_mlp_forward_args* args);

/* Makes each tile's gate and up again. A 16-bit weight gradient is rounded once a tile, so with one
 * the tiles are never more than 8, whatever tile_rows says. F32 gradients set no such limit. dx is
 * the sum of two GEMMs, and is rounded after each. */
typedef struct stepfuse_tiled_mlp_backward_args {
  uint64_t struct_size;
  stepfuse_tensor dy; /* like x */
  stepfuse_tensor x;
  stepfuse_tensor gate_weight;
  stepfuse_tensor up_weight;
  stepfuse_tensor down_weight;
  stepfuse_tensor dx;           /* optional out, like x; may be dy */
  stepfuse_tensor dgate_weight; /* optional out [intermediate, hidden] parameter */
  stepfuse_tensor dup_weight;   /* optional out [intermediate, hidden] parameter */
  stepfuse_tensor ddown_weight; /* optional out [hidden, intermediate] parameter */
  stepfuse_activation activation;
  int64_t tile_rows;
  stepfuse_flag accumulate; /* add to dgate_weight, dup_weight and ddown_weight */
} stepfuse_tiled_mlp_backward_args;

stepfuse_status stepfuse_tiled_mlp_backward_init(stepfuse_tiled_mlp_backward_args* args,
                                                 size_t size);
stepfuse_status stepfuse_tiled_mlp_backward_workspace(stepfuse_backend backend,
                                                      const stepfuse_tiled_mlp_backward_args* args,
                                                      stepfuse_workspace_size* size);
stepfuse_status stepfuse_tiled_mlp_backward(const stepfuse_launch* launch,
                                            const stepfuse_tiled_mlp_backward_args* args);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_MLP_H */
