#include "model/layers/embedding.h"

#include <utility>

namespace trainer {

Embedding::Embedding(LayerContext& context, const ParameterStack& table, int64_t padding_token)
    : context_(context),
      table_(context.groups, table),
      padding_token_(padding_token),
      y_(context.recompute) {}

Activation& Embedding::forward(const Tensor& ids) {
  ids_ = ids;
  const Tensor table = table_.value();
  Buffer y = context_.arena().allocate(table.dtype, {ids_.shape[0], table.shape[1]});
  auto args = default_args<stepfuse_embedding_forward_args>();
  args.ids = ids_;
  args.weight = table;
  args.y = y;
  context_.executor.run(args);
  return y_.hold(std::move(y));
}

void Embedding::backward(const Tensor& dy, bool after_head) const {
  const auto [dtable, accumulate] = table_.gradient();
  if (!dtable.given()) return;
  auto args = default_args<stepfuse_embedding_backward_args>();
  args.dy = dy;
  args.ids = ids_;
  args.dweight = dtable;
  args.padding_index = padding_token_;
  args.accumulate = accumulate || after_head;
  context_.executor.run(args);
}

}  // namespace trainer
