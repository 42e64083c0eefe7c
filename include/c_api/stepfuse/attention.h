/* Multi-token attention: a convolution over attention weights. core.h has the rules that all
 * operators share.
 *
 *   probabilities = round(causal softmax, or causal sparsemax, of each row of scores)
 *   y = conv2d(probabilities, weight) + bias where column <= row, and 0 elsewhere
 *
 * conv2d is PyTorch's cross-correlation, and its result must be square, of a size `outputs` that is
 * at least 1. Padding is symmetric, so an output row can read later rows. Scores and dy are never
 * used where column > row. Every tensor is dense. Strides, paddings and dilations are at most 2^24.
 * On CUDA, a probability that is not finite may reach a few more columns than the filter covers. */
#ifndef STEPFUSE_ATTENTION_H
#define STEPFUSE_ATTENTION_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Without `probabilities`, they are kept in the workspace. */
typedef struct stepfuse_multi_token_attention_forward_args {
  uint64_t struct_size;
  stepfuse_tensor scores; /* [batch, channels, length, length] float */
  stepfuse_tensor weight; /* [out_channels, channels / groups, height, width] parameter */
  stepfuse_tensor bias;   /* optional [out_channels] parameter */
  stepfuse_tensor y;      /* out [batch, out_channels, outputs, outputs] T */
  /* optional out, like scores; may be scores: for the backward pass */
  stepfuse_tensor probabilities;
  stepfuse_flag sparse;    /* sparsemax in place of softmax */
  int64_t groups;          /* divides both channel counts; default 1 */
  int64_t stride_height;   /* default 1 */
  int64_t stride_width;    /* default 1 */
  int64_t padding_height;  /* zeros on either side; default 0 */
  int64_t padding_width;   /* default 0 */
  int64_t dilation_height; /* default 1 */
  int64_t dilation_width;  /* default 1 */
} stepfuse_multi_token_attention_forward_args;

stepfuse_status stepfuse_multi_token_attention_forward_init(
    stepfuse_multi_token_attention_forward_args* args, size_t size);
stepfuse_status stepfuse_multi_token_attention_forward_workspace(
    stepfuse_backend backend, const stepfuse_multi_token_attention_forward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_multi_token_attention_forward(
    const stepfuse_launch* launch, const stepfuse_multi_token_attention_forward_args* args);

/* The gradient of the probabilities may be rounded to T on its way to dscores. */
typedef struct stepfuse_multi_token_attention_backward_args {
  uint64_t struct_size;
  stepfuse_tensor dy; /* [batch, out_channels, outputs, outputs] T */
  /* [batch, channels, length, length] float: from the forward pass */
  stepfuse_tensor probabilities;
  stepfuse_tensor weight;
  stepfuse_tensor dscores; /* optional out, like probabilities */
  /* optional out [out_channels, channels / groups, height, width] parameter */
  stepfuse_tensor dweight;
  stepfuse_tensor dbias; /* optional out [out_channels] parameter */
  stepfuse_flag sparse;
  int64_t groups;
  int64_t stride_height;
  int64_t stride_width;
  int64_t padding_height;
  int64_t padding_width;
  int64_t dilation_height;
  int64_t dilation_width;
  stepfuse_flag accumulate; /* add to dweight and dbias */
} stepfuse_multi_token_attention_backward_args;

stepfuse_status stepfuse_multi_token_attention_backward_init(
    stepfuse_multi_token_attention_backward_args* args, size_t size);
stepfuse_status stepfuse_multi_token_attention_backward_workspace(
    stepfuse_backend backend, const stepfuse_multi_token_attention_backward_args* args,
    stepfuse_workspace_size* size);
stepfuse_status stepfuse_multi_token_attention_backward(
    const stepfuse_launch* launch, const stepfuse_multi_token_attention_backward_args* args);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_ATTENTION_H */
