/* Embedding lookup. core.h has the rules that all operators share. A call takes fewer than 2^31
 * ids, and a table has fewer than 2^31 rows. */
#ifndef STEPFUSE_EMBEDDING_H
#define STEPFUSE_EMBEDDING_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* y[i] = weight[ids[i]]. An id outside [0, vocab) gives a row of NaN and adds 1 to invalid_count.
 */
typedef struct stepfuse_embedding_forward_args {
  uint64_t struct_size;
  stepfuse_tensor ids;           /* [...] index; below vocab: at any one constant stride */
  stepfuse_tensor weight;        /* [vocab, width] float: of y's dtype or F32 */
  stepfuse_tensor y;             /* out [..., width] float */
  stepfuse_tensor invalid_count; /* optional in and out, one I32: added to */
} stepfuse_embedding_forward_args;

stepfuse_status stepfuse_embedding_forward_init(stepfuse_embedding_forward_args* args, size_t size);
stepfuse_status stepfuse_embedding_forward_workspace(stepfuse_backend backend,
                                                     const stepfuse_embedding_forward_args* args,
                                                     stepfuse_workspace_size* size);
stepfuse_status stepfuse_embedding_forward(const stepfuse_launch* launch,
                                           const stepfuse_embedding_forward_args* args);

/* dweight[v] = the sum of dy[i] over ids[i] = v, taken in the order of i. Ids outside [0, vocab)
 * add nothing. */
typedef struct stepfuse_embedding_backward_args {
  uint64_t struct_size;
  stepfuse_tensor dy;       /* [..., width] float */
  stepfuse_tensor ids;      /* [...] index */
  stepfuse_tensor dweight;  /* optional out [vocab, width] parameter */
  int64_t padding_index;    /* an id that adds nothing; default -1, which means none */
  stepfuse_flag accumulate; /* add to dweight: touches only the rows that ids name */
} stepfuse_embedding_backward_args;

stepfuse_status stepfuse_embedding_backward_init(stepfuse_embedding_backward_args* args,
                                                 size_t size);
stepfuse_status stepfuse_embedding_backward_workspace(stepfuse_backend backend,
                                                      const stepfuse_embedding_backward_args* args,
                                                      stepfuse_workspace_size* size);
stepfuse_status stepfuse_embedding_backward(const stepfuse_launch* launch,
                                            const stepfuse_embedding_backward_args* args);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_EMBEDDING_H */
