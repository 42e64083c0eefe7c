// Multi-token attention is a causal softmax or sparsemax, and then a convolution.
#pragma once

#include <stepfuse/attention.h>

#include "core/arguments.h"
#include "ops/attention/multi_token_attention/convolution.h"
#include "ops/attention/softmax/op.h"
#include "ops/attention/sparsemax/op.h"

namespace stepfuse {

struct AttentionForward {
  Rows scores;
  bool sparse = false;
  ConvolutionForward convolution;  // of the probabilities, which need not be given

  static stepfuse_multi_token_attention_forward_args defaults();
  static AttentionForward parse(const stepfuse_multi_token_attention_forward_args& args,
                                Arguments& check);
  WorkspaceSize workspace(Backend backend) const;

  // The caller's, or scratch.
  Rows take_probabilities(Workspace& workspace) const;
};

struct AttentionBackward {
  Rows dscores;
  bool sparse = false;
  FilterGradients filter;  // from the probabilities and dy

  static stepfuse_multi_token_attention_backward_args defaults();
  static AttentionBackward parse(const stepfuse_multi_token_attention_backward_args& args,
                                 Arguments& check);
  WorkspaceSize workspace(Backend backend) const;
};

// A softmax or sparsemax step, in either direction, whose y is the convolution's input.
template <class Step>
Step step_on_probabilities(const Convolution& convolution) {
  Step step{};
  step.rows = convolution.row_count(convolution.input);
  step.width = convolution.input.size;
  step.y = convolution.input.rows;
  // Sparsemax's backward pass needs no mask: it ignores dy where y is 0.
  if constexpr (requires { step.causal_queries; }) step.causal_queries = step.width;
  return step;
}

template <class Call>
void run(Call call, const AttentionForward& op) {
  ConvolutionForward convolution = op.convolution;
  convolution.input.rows = op.take_probabilities(call.workspace);
  const auto normalize = [&](auto step) {
    step.x = op.scores;
    run(call, step);
  };
  if (op.sparse) {
    normalize(step_on_probabilities<SparsemaxForward>(convolution));
  } else {
    normalize(step_on_probabilities<SoftmaxForward>(convolution));
  }
  run(call, convolution);
}

template <class Call>
void run(Call call, const AttentionBackward& op) {
  if (op.filter.sum_count() > 0) run(call, op.filter);
  if (!op.dscores) return;
  // The probabilities' gradient passes through dscores.
  InputGradient dprobabilities{op.filter};
  dprobabilities.input.rows = op.dscores;
  run(call, dprobabilities);
  const auto differentiate = [&](auto step) {
    step.dy = step.dx = op.dscores;
    run(call, step);
  };
  if (op.sparse) {
    differentiate(step_on_probabilities<SparsemaxBackward>(op.filter));
  } else {
    differentiate(step_on_probabilities<SoftmaxBackward>(op.filter));
  }
}

}  // namespace stepfuse
