/* Log-probabilities of given tokens, for DPO, GRPO and scoring. core.h has the rules that all
 * operators share.
 *
 * For a token with logits u = round(x weight^T) + bias and target t:
 *
 *   z = softcap * tanh(u / softcap) / temperature, or u / temperature      p = softmax(z)
 *   log_prob = log p_t                     entropy = -sum_j p_j log p_j,   where 0 log 0 is 0
 *
 * So without a softcap, a bias of -inf rules a class out. The logits are made a piece at a time in
 * the workspace, which picks the plan as it does for stepfuse_linear_cross_entropy_forward. The
 * same values are rounded, and the same layouts are refused.
 *
 * A token whose target is ignore_index has log_prob 0, entropy 0, prediction -1 and zero gradient.
 * Any other target outside [0, vocab) is invalid: it makes that token's log_prob, entropy and
 * gradient NaN and adds 1 to invalid_count, with no stray access. Where the entropy would be NaN,
 * for that reason or another, the prediction is -1.
 *
 * Per-token tensors have x's leading shape [...], at any one constant stride. A call takes fewer
 * than 2^31 tokens. */
#ifndef STEPFUSE_LOG_PROBS_H
#define STEPFUSE_LOG_PROBS_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One GEMM. It saves nothing for the backward pass. */
typedef struct stepfuse_token_log_probs_forward_args {
  uint64_t struct_size;
  stepfuse_tensor x;      /* [..., hidden] float */
  stepfuse_tensor weight; /* [vocab, hidden] parameter */
  stepfuse_tensor target; /* [...] index; below vocab: or ignore_index */
  stepfuse_tensor bias;   /* optional [vocab] parameter */
  double temperature;     /* positive and finite; default 1 */
  double softcap;         /* default 0, which means no cap */
  int64_t ignore_index;   /* default -100 */
  /* An upper bound on the tokens that are not ignored. They are packed on the device and no GEMM
   * work goes to the rest. If more are kept, the last of them are invalid; default -1, which means
   * no bound */
  int64_t max_kept_tokens;
  stepfuse_tensor log_prob;      /* out [...] F32 */
  stepfuse_tensor entropy;       /* optional out [...] F32: in nats */
  stepfuse_tensor prediction;    /* optional out [...] index: argmax z, the lowest on a tie */
  stepfuse_tensor invalid_count; /* optional in and out, one I32: added to */
} stepfuse_token_log_probs_forward_args;

stepfuse_status stepfuse_token_log_probs_forward_init(stepfuse_token_log_probs_forward_args* args,
                                                      size_t size);
stepfuse_status stepfuse_token_log_probs_forward_workspace(
    stepfuse_backend backend, const stepfuse_token_log_probs_forward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_token_log_probs_forward(const stepfuse_launch* launch,
                                                 const stepfuse_token_log_probs_forward_args* args);

/* The gradients of sum(dlog_prob * log_prob + dentropy * entropy). One of the two upstream
 * gradients may be absent, and is then 0. It makes the logits again, so it takes one GEMM and one
 * more for each of dx and dweight. The fields from x to max_kept_tokens are as in the forward
 * pass. */
typedef struct stepfuse_token_log_probs_backward_args {
  uint64_t struct_size;
  stepfuse_tensor x;
  stepfuse_tensor weight;
  stepfuse_tensor target;
  stepfuse_tensor bias;
  double temperature;
  double softcap;
  int64_t ignore_index;
  int64_t max_kept_tokens;
  stepfuse_tensor dlog_prob; /* optional [...] float */
  stepfuse_tensor dentropy;  /* optional [...] float */
  stepfuse_tensor dx;        /* optional out, like x */
  stepfuse_tensor dweight;   /* optional out [vocab, hidden] parameter */
  stepfuse_tensor dbias;     /* optional out [vocab] parameter; needs bias */
  stepfuse_flag accumulate;  /* add to dweight and dbias */
} stepfuse_token_log_probs_backward_args;

stepfuse_status stepfuse_token_log_probs_backward_init(stepfuse_token_log_probs_backward_args* args,
                                                       size_t size);
stepfuse_status stepfuse_token_log_probs_backward_workspace(
    stepfuse_backend backend, const stepfuse_token_log_probs_backward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_token_log_probs_backward(
    const stepfuse_launch* launch, const stepfuse_token_log_probs_backward_args* args);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_LOG_PROBS_H */
