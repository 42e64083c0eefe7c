#include "model/attention/plain_attention.h"

#include <limits>

#include "device/basic.h"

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

int64_t PlainAttention::index_size() const {
  return shape().documents ? shape().batch * shape().seq : 0;
}

// For each token, how far it is from its document's start to the sequence's end.
void PlainAttention::write_index(std::span<const int64_t> positions,
                                 std::span<int64_t> index) const {
  for (int64_t token = 0; token < std::ssize(index); ++token) {
    index[token] = shape().seq - (token % shape().seq - positions[token]);
  }
}

// [tokens, seq], with -inf before each token's document and 0 from there on. Every such row is a
// window on a run of -inf followed by a run of 0, so a lookup makes them all.
Buffer PlainAttention::document_mask(Executor& executor, const Tensor& index, DType dtype) const {
  const int64_t seq = shape().seq;
  const Buffer runs = executor.arena().allocate(dtype, {2, seq});
  fill(executor, runs.select(0, 0), -std::numeric_limits<double>::infinity());
  fill(executor, runs.select(0, 1), 0);
  Tensor windows(runs.data, dtype, {seq + 1, seq});
  windows.strides[0] = 1;

  Buffer mask = executor.arena().allocate(dtype, {index.shape[0], seq});
  auto args = default_args<stepfuse_embedding_forward_args>();
  args.ids = index;
  args.weight = windows;
  args.y = mask;
  executor.run(args);
  return mask;
}

Buffer PlainAttention::probabilities(Executor& executor, const Heads& inputs,
                                     const Tensor& index) const {
  const Tensor q = grouped(inputs.q);
  Shape sizes = q.sizes();
  sizes.back() = shape().seq;
  Buffer scores = executor.arena().allocate(q.dtype, sizes);
  Buffer mask;
  Tensor mask_of_heads;
  if (shape().documents) {
    mask = document_mask(executor, index, q.dtype);
    mask_of_heads = mask.unflatten(0, {shape().batch, 1, 1, shape().seq})
                        .broadcast(1, sizes[1])
                        .broadcast(kGroupDim, sizes[kGroupDim]);
  }
  matmul(executor, q, transposed(grouped(inputs.k)), scores, mask_of_heads);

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

Buffer PlainAttention::forward(Executor& executor, const Heads& inputs, const Tensor& index,
                               const Tensor& out) const {
  matmul(executor, probabilities(executor, inputs, index), grouped(inputs.v), grouped(out));
  return {};
}

void PlainAttention::backward(Executor& executor, const Heads& inputs, const Tensor& index,
                              const Tensor& /*out*/, const Tensor& /*statistics*/,
                              const Tensor& dout, const Heads& gradients) const {
  const Buffer weights = probabilities(executor, inputs, index);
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
