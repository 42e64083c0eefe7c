#include "model/layers/self_attention.h"

namespace trainer {

SelfAttention::SelfAttention(LayerContext& context, LinearFactory& linears, RotaryTables& tables,
                             const Attention& attention, const AttentionSpec& spec)
    : context_(context),
      attention_(attention),
      kind_(spec.kind),
      qkv_projection_(linears.make(spec.qkv, Recompute::kAll)),
      rotary_(context, tables, spec),
      out_projection_(linears.make(spec.out, Recompute::kAll)),
      rotated_(context.recompute, Recompute::kNorms, [this] { return rotate(); }),
      attended_(context.recompute, Recompute::kAttention, [this] { return attend_again(); }),
      lse_(context.recompute, Recompute::kAttention, nullptr) {}

Activation& SelfAttention::forward(RmsNorm& x, const Documents& documents, Activation* residual) {
  documents_ = documents;
  qkv_ = &qkv_projection_->forward(&x);
  attend(rotated_heads());
  Activation& y = out_projection_->forward(&attended_, residual);
  attended_.set_aside();
  return y;
}

Buffer SelfAttention::backward(const Tensor& dy) {
  const Buffer dqkv = attend_backward(out_projection_->backward(dy));
  const AttentionShape& shape = attention_.shape();
  if (rotary_.exists())
    rotary_.backward(shape.unpack(qkv_->get()), documents_.positions, shape.unpack(dqkv));
  qkv_->discard();
  return qkv_projection_->backward(dqkv);
}

// Rows as wide as qkv's give q, k and v the same strides, though v is read where it already is.
Buffer SelfAttention::rotate() {
  const AttentionShape& shape = attention_.shape();
  Buffer rotated = context_.arena().allocate_like(qkv_->get());
  rotary_.forward(shape.unpack(qkv_->get()), documents_.positions, shape.unpack(rotated));
  return rotated;
}

Heads SelfAttention::rotated_heads() {
  if (!rotary_.exists()) return attention_.shape().unpack(qkv_->get());
  Heads heads = attention_.shape().unpack(rotated_.get());
  heads.v = attention_.shape().unpack(qkv_->get()).v;
  return heads;
}

void SelfAttention::attend(const Heads& heads) {
  const AttentionShape& shape = attention_.shape();
  attended_.hold(context_.arena().allocate(
      heads.q.dtype, {shape.batch * shape.seq, shape.heads * shape.head_dim}));
  lse_.hold(attention_.forward(context_.executor, kind_, heads, documents_.offsets,
                               shape.split_heads(attended_.get())));
  lse_.set_aside();
  rotated_.set_aside();
  qkv_->set_aside();
}

// Memory is at its shortest here, and the MLP's backward pass comes next.
Buffer SelfAttention::attend_again() {
  attend(rotated_heads());
  rotated_.discard();
  return attended_.take();
}

// Returns the gradient of the rotated q and k, and of v.
Buffer SelfAttention::attend_backward(Buffer dattended) {
  const AttentionShape& shape = attention_.shape();
  Buffer dqkv = context_.arena().allocate_like(qkv_->get());
  const Heads heads = rotated_heads();
  attention_.backward(context_.executor, kind_, heads, documents_.offsets,
                      shape.split_heads(attended_.get()), lse_.get(), shape.split_heads(dattended),
                      shape.unpack(dqkv));
  rotated_.discard();
  lse_.discard();
  attended_.discard();
  return dqkv;
}

}  // namespace trainer
