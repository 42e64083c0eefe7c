/* Gated activations. core.h has the rules that all operators share. */
#ifndef STEPFUSE_ACTIVATION_H
#define STEPFUSE_ACTIVATION_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* SwiGLU:   u = gate_multiplier * gate      y = u * sigmoid(u) * up * down_multiplier
 *
 * Give gate and up, or gate_up alone. */
typedef struct stepfuse_swiglu_forward_args {
  uint64_t struct_size;
  stepfuse_tensor gate;    /* [..., width] float */
  stepfuse_tensor up;      /* like gate */
  stepfuse_tensor gate_up; /* [..., 2 * width] float; packs gate and up */
  stepfuse_tensor y;       /* out [..., width] T; may be gate or up */
  double gate_multiplier;  /* default 1 */
  double down_multiplier;  /* default 1 */
} stepfuse_swiglu_forward_args;

stepfuse_status stepfuse_swiglu_forward_init(stepfuse_swiglu_forward_args* args, size_t size);
stepfuse_status stepfuse_swiglu_forward_workspace(stepfuse_backend backend,
                                                  const stepfuse_swiglu_forward_args* args,
                                                  stepfuse_workspace_size* size);
stepfuse_status stepfuse_swiglu_forward(const stepfuse_launch* launch,
                                        const stepfuse_swiglu_forward_args* args);

/*   e = dy * down_multiplier      s = sigmoid(u)
 *   dup = e * u * s               dgate = e * up * gate_multiplier * (s + u * s * (1 - s))
 *
 * Ask for either or both of dgate and dup, or for dgate_up, whichever form the inputs take. */
typedef struct stepfuse_swiglu_backward_args {
  uint64_t struct_size;
  stepfuse_tensor dy; /* [..., width] T */
  stepfuse_tensor gate;
  stepfuse_tensor up;
  stepfuse_tensor gate_up;
  stepfuse_tensor dgate; /* optional out, like dy; may be gate or dy */
  stepfuse_tensor dup;   /* optional out, like dy; may be up or dy */
  /* optional out [..., 2 * width] T; packs dgate and dup; may be gate_up */
  stepfuse_tensor dgate_up;
  stepfuse_tensor y; /* optional out, like dy; may be dy: the forward result, rebuilt */
  double gate_multiplier;
  double down_multiplier;
} stepfuse_swiglu_backward_args;

stepfuse_status stepfuse_swiglu_backward_init(stepfuse_swiglu_backward_args* args, size_t size);
stepfuse_status stepfuse_swiglu_backward_workspace(stepfuse_backend backend,
                                                   const stepfuse_swiglu_backward_args* args,
                                                   stepfuse_workspace_size* size);
stepfuse_status stepfuse_swiglu_backward(const stepfuse_launch* launch,
                                         const stepfuse_swiglu_backward_args* args);

/* The values of torch.nn.functional.gelu's `approximate`. */
typedef int64_t stepfuse_approximation;
enum {
  STEPFUSE_APPROXIMATION_NONE = 0, /* gelu(x) = x (1 + erf(x / sqrt(2))) / 2 */
  STEPFUSE_APPROXIMATION_TANH = 1  /* x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2: Gemma */
};

/* GeGLU:   y = gelu(gate) * up
 *
 * Give gate and up, or gate_up alone. */
typedef struct stepfuse_geglu_forward_args {
  uint64_t struct_size;
  stepfuse_tensor gate;               /* [..., width] float */
  stepfuse_tensor up;                 /* like gate */
  stepfuse_tensor gate_up;            /* [..., 2 * width] float; packs gate and up */
  stepfuse_tensor y;                  /* out [..., width] T; may be gate or up */
  stepfuse_approximation approximate; /* default NONE */
} stepfuse_geglu_forward_args;

stepfuse_status stepfuse_geglu_forward_init(stepfuse_geglu_forward_args* args, size_t size);
stepfuse_status stepfuse_geglu_forward_workspace(stepfuse_backend backend,
                                                 const stepfuse_geglu_forward_args* args,
                                                 stepfuse_workspace_size* size);
stepfuse_status stepfuse_geglu_forward(const stepfuse_launch* launch,
                                       const stepfuse_geglu_forward_args* args);

/*   dup = dy * gelu(gate)      dgate = dy * up * gelu'(gate)
 *
 * Ask for either or both of dgate and dup, or for dgate_up, whichever form the inputs take. */
typedef struct stepfuse_geglu_backward_args {
  uint64_t struct_size;
  stepfuse_tensor dy; /* [..., width] T */
  stepfuse_tensor gate;
  stepfuse_tensor up;
  stepfuse_tensor gate_up;
  stepfuse_tensor dgate; /* optional out, like dy; may be gate or dy */
  stepfuse_tensor dup;   /* optional out, like dy; may be up or dy */
  /* optional out [..., 2 * width] T; packs dgate and dup; may be gate_up */
  stepfuse_tensor dgate_up;
  stepfuse_tensor y; /* optional out, like dy; may be dy: the forward result, rebuilt */
  stepfuse_approximation approximate;
} stepfuse_geglu_backward_args;

stepfuse_status stepfuse_geglu_backward_init(stepfuse_geglu_backward_args* args, size_t size);
stepfuse_status stepfuse_geglu_backward_workspace(stepfuse_backend backend,
                                                  const stepfuse_geglu_backward_args* args,
                                                  stepfuse_workspace_size* size);
stepfuse_status stepfuse_geglu_backward(const stepfuse_launch* launch,
                                        const stepfuse_geglu_backward_args* args);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_ACTIVATION_H */
