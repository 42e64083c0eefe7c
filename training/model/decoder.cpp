#include "model/decoder.h"

#include <utility>

#include "device/trace.h"

namespace trainer {
namespace {

constexpr size_t kEmbeddingGroup = ModelSpec::kEmbeddingGroup;

}  // namespace

Decoder::Decoder(Executor& executor, const ModelConfig& config, ModelSpec spec, DType dtype,
                 const Precision& precision, const Attention& attention, const ModelLayout& layout,
                 ParameterStore& store, ActivationPolicy policy)
    : spec_(std::move(spec)),
      tied_(config.tied_embeddings),
      policy_(std::move(policy)),
      context_{executor, {layout, store}, dtype, policy_.keeps_transposed_weights},
      rotary_tables_(executor, attention.shape()),
      linears_(context_, precision, spec_.lora.has_value(), config.layers * Block::kLinears),
      embedding_(context_, spec_.embedding),
      head_(context_, spec_.final_norm, tied_ ? spec_.embedding.table : spec_.projection,
            policy_.loss_workspace_share, precision.int8_head_gradient) {
  for (const BlockSpec& block : spec_.blocks)
    blocks_.emplace_back(context_, linears_, rotary_tables_, attention, block);
}

void Decoder::build_tables() {
  rotary_tables_.build();
  linears_.clear_state();
  if (!policy_.keeps_transposed_weights) return;
  for (size_t layer = 0; layer < blocks_.size(); ++layer) {
    context_.groups.acquire_weights(ModelSpec::block_group(layer));
    blocks_[layer].prepare();
    context_.groups.release_weights(ModelSpec::block_group(layer));
  }
}

Activation& Decoder::hidden_states(const MicroBatch& batch,
                                   const std::vector<Recompute>& recompute) {
  AcquiredGroups& groups = context_.groups;
  groups.acquire_weights(kEmbeddingGroup);
  Activation* x = &embedding_.forward(batch.inputs);
  groups.release_weights(kEmbeddingGroup);

  for (size_t layer = 0; layer < blocks_.size(); ++layer) {
    const TraceRange range(formatted("block {} forward", layer));
    context_.recompute = recompute[layer];
    groups.acquire_weights(ModelSpec::block_group(layer));
    x = &blocks_[layer].forward(*x, batch.documents);
    groups.release_weights(ModelSpec::block_group(layer));
  }
  return *x;
}

void Decoder::forward(const MicroBatch& batch) {
  Activation& x = hidden_states(batch, std::vector(blocks_.size(), Recompute::kNoBackward));
  acquire_head_weights();
  head_.forward(x, batch.targets);
  release_head_weights();
}

void Decoder::forward_backward(const MicroBatch& batch) {
  AcquiredGroups& groups = context_.groups;
  Activation& x = hidden_states(batch, policy_.recompute);
  context_.recompute = Recompute::kNothing;

  Buffer dresidual;
  {
    const TraceRange range("head and loss");
    // A tied table's gradient is begun by the head and finished by the lookup.
    if (tied_) groups.acquire_gradients(kEmbeddingGroup);
    acquire_head_weights();
    groups.acquire_gradients(spec_.head_group());
    dresidual = head_.forward_backward(x, batch.targets);
    release_head_weights();
    groups.release_gradients(spec_.head_group());
  }

  for (size_t layer = blocks_.size(); layer-- > 0;) {
    const TraceRange range(formatted("block {} backward", layer));
    const size_t group = ModelSpec::block_group(layer);
    groups.acquire_weights(group);
    groups.acquire_gradients(group);
    blocks_[layer].backward(dresidual);
    groups.release_weights(group);
    groups.release_gradients(group);
  }

  if (!tied_) groups.acquire_gradients(kEmbeddingGroup);
  embedding_.backward(dresidual, /*after_head=*/tied_);
  groups.release_gradients(kEmbeddingGroup);
}

// A tied table is large and comes first, so that a store can fetch it during the last block.
void Decoder::acquire_head_weights() {
  if (tied_) context_.groups.acquire_weights(kEmbeddingGroup);
  context_.groups.acquire_weights(spec_.head_group());
}

void Decoder::release_head_weights() {
  if (tied_) context_.groups.release_weights(kEmbeddingGroup);
  context_.groups.release_weights(spec_.head_group());
}

std::vector<size_t> Decoder::weight_order(const ModelConfig& config, const ModelLayout& layout) {
  const auto layers = static_cast<size_t>(config.layers);
  std::vector<size_t> order;
  const auto add = [&](size_t group) {
    order.insert(order.end(), layout.units_of(group).begin(), layout.units_of(group).end());
  };
  add(kEmbeddingGroup);
  for (size_t layer = 0; layer < layers; ++layer) add(ModelSpec::block_group(layer));
  if (config.tied_embeddings) add(kEmbeddingGroup);
  add(ModelSpec::block_group(layers));
  for (size_t layer = layers; layer-- > 0;) add(ModelSpec::block_group(layer));
  return order;
}

}  // namespace trainer
