#include "model/layers/embedding.h"

#include <cmath>
#include <utility>

namespace trainer {
namespace {

// transformers holds the scale in fp32, and rounds it to the model's dtype before it multiplies.
double rounded_scale(double scale, DType dtype) {
  constexpr int kBf16Digits = 8;
  const auto single = static_cast<float>(scale);
  if (dtype == kF32) return single;
  const int shift = kBf16Digits - 1 - std::ilogb(single);
  return std::ldexp(std::nearbyint(std::ldexp(single, shift)), -shift);
}

}  // namespace

Embedding::Embedding(LayerContext& context, const EmbeddingSpec& spec)
    : context_(context),
      table_(context.groups, spec.table),
      padding_token_(spec.padding_token),
      scale_(rounded_scale(spec.scale, context.dtype)),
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
  scale_in_place(y);
  return y_.hold(std::move(y));
}

void Embedding::backward(const Tensor& dy, bool after_head) const {
  const auto [dtable, accumulate] = table_.gradient();
  if (!dtable.given()) return;
  scale_in_place(dy);
  auto args = default_args<stepfuse_embedding_backward_args>();
  args.dy = dy;
  args.ids = ids_;
  args.dweight = dtable;
  args.padding_index = padding_token_;
  args.accumulate = accumulate || after_head;
  context_.executor.run(args);
}

void Embedding::scale_in_place(const Tensor& rows) const {
  if (scale_ == 1) return;
  auto args = default_args<stepfuse_scale_add_args>();
  args.out = args.x = rows;
  args.alpha.value = scale_;
  context_.executor.run(args);
}

}  // namespace trainer
