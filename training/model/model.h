#pragma once

#include <optional>
#include <vector>

#include "model/attention/attention.h"
#include "model/block.h"
#include "model/config.h"
#include "model/layout.h"
#include "model/rotary.h"
#include "parameters/unit_store.h"

namespace trainer {

// The ways in which the model can give up speed for memory.
struct ActivationPolicy {
  std::vector<Recompute> recompute;  // one for each block
  // The last so many keep the results of their norms and RoPE, and any transposed FP8 copies.
  int64_t blocks_keeping_norms = 0;
  double loss_workspace_share = 1;  // as Executor::workspace_bytes takes it
};

struct MicroBatch {
  Tensor inputs;   // [tokens] token ids
  Tensor targets;  // [tokens] token ids, or -100 where there is nothing to learn
  Documents documents;
  // If some targets may be ignored, how many are not. The loss then does no work on the others.
  std::optional<int64_t> kept_targets;
  int64_t step_targets = 0;  // the targets that count in the whole step: the loss's denominator
  Tensor loss;               // out, one F32: this micro-batch's part of the step's loss
};

// The decoder, with an explicit forward and backward pass.
class Model : Immovable {
 public:
  Model(Executor& executor, const ModelConfig& config, const ModelLayout& layout,
        const Attention& attention, UnitStore& store, ActivationPolicy policy, bool fp8);

  void build_tables() const;

  // The units whose weights forward_backward acquires, in order.
  static std::vector<size_t> weight_order(const ModelConfig& config, const ModelLayout& layout);

  // Hands the gradient of every unit to the store.
  void forward_backward(const MicroBatch& batch);
  // Only the loss. It acquires weights in the same order, as far as the head.
  void forward(const MicroBatch& batch);

 private:
  Buffer embed(const MicroBatch& batch);
  Block acquire_block(size_t layer, const MicroBatch& batch);
  HeadTensors acquire_head();
  void run_loss(const MicroBatch& batch, stepfuse_linear_cross_entropy_forward_args args);
  Buffer head_forward_backward(Buffer residual, const MicroBatch& batch,
                               const WeightGradient& tied_gradient);
  WeightGradient acquire_embedding_gradient();
  void embed_backward(const Tensor& dresidual, const Tensor& ids, const WeightGradient& dtable);

  Executor& executor_;
  ModelConfig config_;
  const ModelLayout& layout_;
  const Attention& attention_;
  UnitStore& store_;
  ActivationPolicy policy_;
  Rotary rotary_;
  Tensor fp8_scales_;  // given only with FP8
};

}  // namespace trainer
