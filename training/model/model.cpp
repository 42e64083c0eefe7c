#include "model/model.h"

#include <algorithm>
#include <utility>

#include "device/basic.h"
#include "device/trace.h"

namespace trainer {
namespace {

constexpr size_t kEmbeddingUnit = ModelLayout::kEmbeddingUnit;
constexpr int64_t kGemmTile = 128;

}  // namespace

Model::Model(Executor& executor, const ModelConfig& config, const ModelLayout& layout,
             const Attention& attention, UnitStore& store, ActivationPolicy policy, bool fp8)
    : executor_(executor),
      config_(config),
      layout_(layout),
      attention_(attention),
      store_(store),
      policy_(std::move(policy)),
      rotary_(executor, config, attention.shape().seq) {
  if (fp8) {
    fp8_scales_ =
        executor.arena().resident("tables and scalars", kF32, {config.layers, Block::kScaleWords});
  }
}

void Model::build_tables() const {
  rotary_.build_tables();
  if (fp8_scales_.given()) fill(executor_, fp8_scales_, 0);
}

std::vector<size_t> Model::weight_order(const ModelConfig& config, const ModelLayout& layout) {
  const auto layers = static_cast<size_t>(config.layers);
  std::vector<size_t> order{kEmbeddingUnit};
  for (size_t layer = 0; layer < layers; ++layer) order.push_back(ModelLayout::block_unit(layer));
  if (config.tied_embeddings) order.push_back(kEmbeddingUnit);
  order.push_back(layout.head_unit());
  for (size_t layer = layers; layer-- > 0;) order.push_back(ModelLayout::block_unit(layer));
  return order;
}

void Model::forward_backward(const MicroBatch& batch) {
  std::vector<BlockActivations> kept(config_.layers);
  Buffer residual = embed(batch);
  for (size_t layer = 0; layer < kept.size(); ++layer) {
    const TraceRange range(formatted("block {} forward", layer));
    const bool keeps_norms = std::cmp_less_equal(kept.size() - layer, policy_.blocks_keeping_norms);
    residual =
        acquire_block(layer, batch)
            .forward(std::move(residual), policy_.recompute[layer], keeps_norms, kept[layer]);
    store_.release_weights(ModelLayout::block_unit(layer));
  }

  // A tied table's gradient is begun by the head and finished by the lookup.
  WeightGradient dtable;
  if (config_.tied_embeddings) dtable = acquire_embedding_gradient();
  const Buffer dresidual = head_forward_backward(std::move(residual), batch, dtable);

  for (size_t layer = kept.size(); layer-- > 0;) {
    const TraceRange range(formatted("block {} backward", layer));
    const size_t unit = ModelLayout::block_unit(layer);
    const Block block = acquire_block(layer, batch);
    const GradientPlace place = store_.acquire_gradients(unit);
    block.backward(std::move(kept[layer]), dresidual,
                   {layout_.block(place.flat), place.accumulate});
    store_.release_weights(unit);
    store_.release_gradients(unit);
  }

  embed_backward(dresidual, batch.inputs,
                 config_.tied_embeddings ? WeightGradient{dtable.tensor, /*accumulate=*/true}
                                         : acquire_embedding_gradient());
  store_.release_gradients(kEmbeddingUnit);
}

void Model::forward(const MicroBatch& batch) {
  Buffer residual = embed(batch);
  for (size_t layer = 0; std::cmp_less(layer, config_.layers); ++layer) {
    BlockActivations dropped;
    residual = acquire_block(layer, batch)
                   .forward(std::move(residual), Recompute::kAll, /*keeps_norms=*/false, dropped);
    store_.release_weights(ModelLayout::block_unit(layer));
  }

  const HeadTensors weights = acquire_head();
  const RmsNorm norm(executor_, residual, weights.norm, config_.norm_eps);
  auto args = default_args<stepfuse_linear_cross_entropy_forward_args>();
  args.x = norm.y();
  args.weight = weights.projection;
  run_loss(batch, args);
  if (config_.tied_embeddings) store_.release_weights(kEmbeddingUnit);
  store_.release_weights(layout_.head_unit());
}

Buffer Model::embed(const MicroBatch& batch) {
  const Tensor table = layout_.embedding(store_.acquire_weights(kEmbeddingUnit));
  Buffer embedded =
      executor_.arena().allocate(table.dtype, {batch.inputs.shape[0], config_.hidden});
  auto args = default_args<stepfuse_embedding_forward_args>();
  args.ids = batch.inputs;
  args.weight = table;
  args.y = embedded;
  executor_.run(args);
  store_.release_weights(kEmbeddingUnit);
  return embedded;
}

Block Model::acquire_block(size_t layer, const MicroBatch& batch) {
  const BlockTensors weights =
      layout_.block(store_.acquire_weights(ModelLayout::block_unit(layer)));
  const Tensor scales =
      fp8_scales_.given() ? fp8_scales_.select(0, static_cast<int64_t>(layer)) : Tensor();
  return {executor_, attention_, rotary_, config_.norm_eps, weights, scales, batch.documents};
}

// A tied table is given as the projection.
HeadTensors Model::acquire_head() {
  // The large table comes first, so that a store can fetch it during the last block.
  const Tensor table = config_.tied_embeddings
                           ? layout_.embedding(store_.acquire_weights(kEmbeddingUnit))
                           : Tensor();
  HeadTensors weights = layout_.head(store_.acquire_weights(layout_.head_unit()));
  if (table.given()) weights.projection = table;
  return weights;
}

void Model::run_loss(const MicroBatch& batch, stepfuse_linear_cross_entropy_forward_args args) {
  args.target = batch.targets;
  args.denominator.value = static_cast<double>(batch.step_targets);
  args.loss = batch.loss;
  size_t workspace_bytes = executor_.workspace_bytes(args, policy_.loss_workspace_share);
  if (batch.kept_targets) {
    // The memory plan holds one size: enough to gather all but one token, or to take them as they
    // lie.
    args.max_kept_tokens = batch.targets.shape[0] - 1;
    workspace_bytes =
        std::max(workspace_bytes, executor_.workspace_bytes(args, policy_.loss_workspace_share));
    // Whole tiles cost the GEMMs no more, and make few shapes to choose algorithms for.
    args.max_kept_tokens = (*batch.kept_targets + kGemmTile - 1) / kGemmTile * kGemmTile;
  }
  executor_.run_within(workspace_bytes, args);
}

// Returns the gradient of `residual`. The logits exist only a piece at a time, in the workspace.
Buffer Model::head_forward_backward(Buffer residual, const MicroBatch& batch,
                                    const WeightGradient& tied_gradient) {
  const TraceRange range("head and loss");
  const bool tied = config_.tied_embeddings;
  const HeadTensors weights = acquire_head();
  const GradientPlace place = store_.acquire_gradients(layout_.head_unit());
  const HeadTensors dweights = layout_.head(place.flat);
  const RmsNorm norm(executor_, residual, weights.norm, config_.norm_eps);
  Buffer gradient = executor_.arena().allocate_like(residual);

  auto args = default_args<stepfuse_linear_cross_entropy_forward_args>();
  args.x = norm.y();
  args.weight = weights.projection;
  args.dx = gradient;
  args.dweight = tied ? tied_gradient.tensor : dweights.projection;
  args.accumulate = tied ? tied_gradient.accumulate : place.accumulate;
  run_loss(batch, args);
  if (tied) store_.release_weights(kEmbeddingUnit);

  norm.backward(weights.norm, gradient, /*dresidual=*/{}, gradient,
                {dweights.norm, place.accumulate});
  residual.release();
  store_.release_weights(layout_.head_unit());
  store_.release_gradients(layout_.head_unit());
  return gradient;
}

WeightGradient Model::acquire_embedding_gradient() {
  const GradientPlace place = store_.acquire_gradients(kEmbeddingUnit);
  return {layout_.embedding(place.flat), place.accumulate};
}

void Model::embed_backward(const Tensor& dresidual, const Tensor& ids,
                           const WeightGradient& dtable) {
  auto args = default_args<stepfuse_embedding_backward_args>();
  args.dy = dresidual;
  args.ids = ids;
  args.dweight = dtable.tensor;
  args.padding_index = config_.padding_token;
  args.accumulate = dtable.accumulate;
  executor_.run(args);
}

}  // namespace trainer
