#include "attention/plain_attention.h"

#include "ops/basic.h"

namespace trainer {
namespace {

constexpr int kGroupDim = 2;

}  // namespace

// Views heads as [batch, kv_heads, group, seq, head_dim], where a group is the query heads that
// share one key and value head. That head is repeated at stride 0.
Tensor PlainAttention::grouped(const Tensor& heads) const {
  const int64_t kv_heads = shape().kv_heads;
  const Tensor view =
      heads.unflatten(2, {kv_heads, heads.shape[2] / kv_heads}).permute({0, 2, 3, 1, 4});
  return view.shape[kGroupDim] == 1 ? view.broadcast(kGroupDim, shape().heads / kv_heads) : view;
}

Buffer PlainAttention::probabilities(Executor& executor, const Heads& inputs) const {
  const Tensor q = grouped(inputs.q);
  Shape sizes = q.sizes();
  sizes.back() = shape().seq;
  Buffer scores = executor.arena().allocate(q.dtype, sizes);
  matmul(executor, q, transposed(grouped(inputs.k)), scores);

  auto args = default_args<stepfuse_softmax_forward_args>();
  args.x = scores;
  args.y = scores;
  args.scale = shape().scale();
  args.causal = 1;
  executor.run(args);
  return scores;
}

// kv_gradient = the sum of scores^T query_side over the members of each group.
void PlainAttention::sum_over_group(Executor& executor, const Tensor& scores,
                                    const Tensor& query_side, const Tensor& kv_gradient) const {
  const Tensor sum = grouped(kv_gradient).select(kGroupDim, 0);
  for (int64_t member = 0; member < scores.shape[kGroupDim]; ++member) {
    matmul(executor, transposed(scores.select(kGroupDim, member)),
           grouped(query_side).select(kGroupDim, member), sum, member == 0 ? Tensor() : sum);
  }
}

Buffer PlainAttention::forward(Executor& executor, const Heads& inputs, const Tensor& out) const {
  matmul(executor, probabilities(executor, inputs), grouped(inputs.v), grouped(out));
  return {};
}

void PlainAttention::backward(Executor& executor, const Heads& inputs, const Tensor& /*out*/,
                              const Tensor& /*statistics*/, const Tensor& dout,
                              const Heads& gradients) const {
  const Buffer weights = probabilities(executor, inputs);
  sum_over_group(executor, weights, dout, gradients.v);

  const Buffer dscores = executor.arena().allocate_like(weights);
  matmul(executor, grouped(dout), transposed(grouped(inputs.v)), dscores);
  auto args = default_args<stepfuse_softmax_backward_args>();
  args.dy = dscores;
  args.y = weights;
  args.dx = dscores;
  args.scale = shape().scale();
  args.causal = 1;
  executor.run(args);

  matmul(executor, dscores, grouped(inputs.k), grouped(gradients.q));
  sum_over_group(executor, dscores, inputs.q, gradients.k);
}

}  // namespace trainer
