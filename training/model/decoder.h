#pragma once

#include <deque>
#include <vector>

#include "model/block.h"
#include "model/layers/embedding.h"
#include "model/layers/head.h"

namespace trainer {

// The ways in which the model can give up speed for memory.
struct ActivationPolicy {
  std::vector<Recompute> recompute;  // one for each block
  double loss_workspace_share = 1;   // as Executor::workspace_bytes takes it
  // Of a frozen INT8 weight, on one rank. Otherwise each backward pass makes the transpose.
  bool keeps_transposed_weights = false;
};

struct MicroBatch {
  Tensor inputs;  // [tokens] token ids
  Documents documents;
  Targets targets;
};

// The model: an embedding, blocks and a head, with an explicit forward and backward pass.
class Decoder : Immovable {
 public:
  Decoder(Executor& executor, const ModelConfig& config, ModelSpec spec, DType dtype,
          const Precision& precision, const Attention& attention, const ModelLayout& layout,
          ParameterStore& store, ActivationPolicy policy);

  // Call it once the frozen weights have been loaded.
  void build_tables();

  // The units whose weights forward_backward acquires, in order.
  static std::vector<size_t> weight_order(const ModelConfig& config, const ModelLayout& layout);

  // Hands the gradient of every trained unit to the store.
  void forward_backward(const MicroBatch& batch);
  // Only the loss. It acquires weights in the same order, as far as the head.
  void forward(const MicroBatch& batch);

 private:
  Activation& hidden_states(const MicroBatch& batch, const std::vector<Recompute>& recompute);
  void acquire_head_weights();
  void release_head_weights();

  ModelSpec spec_;
  bool tied_;
  ActivationPolicy policy_;
  LayerContext context_;
  RotaryTables rotary_tables_;
  LinearFactory linears_;
  Embedding embedding_;
  std::deque<Block> blocks_;
  Head head_;
};

}  // namespace trainer
