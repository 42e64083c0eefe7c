// The number format of the blocks' GEMMs. Each is a subclass of TrainedLinear, with a file in this
// folder.
#pragma once

#include <array>
#include <memory>

#include "model/config.h"
#include "model/linear/linear.h"

namespace trainer {

struct Precision {
  const char* flag = "";      // that asks for it
  const char* help = "";      // of that flag
  const char* name = "";      // empty where it is the weights' own dtype
  int64_t size_multiple = 1;  // of a micro-batch's tokens, and of every layer's width
  int least_capability = 0;   // of a GPU: 89 is compute capability 8.9
  // How much the planner may add to a step's memory to keep what Recompute::kNorms drops.
  double memory_share_for_norms = 0;
  bool int8_head_gradient = false;  // of its weight
  int64_t state_words = 0;  // F32 words that each layer holds on the device, and that start as 0
  std::unique_ptr<Linear> (*make_linear)(const Linear::Setup& setup, const Tensor& state) = nullptr;
  // Null if it has no LoRA.
  std::unique_ptr<Linear> (*make_lora_linear)(const Linear::Setup& setup) = nullptr;
  bool quantizes_frozen_weights = false;

  // These throw an error that names the flag.
  void check_sizes(const ModelConfig& model, int64_t micro_batch_tokens) const;
  void check_gpu(const Device& gpu) const;
};

std::unique_ptr<Linear> make_dense_lora_linear(const Linear::Setup& setup);
std::unique_ptr<Linear> make_int8_lora_linear(const Linear::Setup& setup);

extern const Precision kDense;
extern const Precision kFp8;
extern const Precision kInt8;
extern const Precision kInt8Backward;
// Those that have a flag.
inline constexpr std::array kPrecisions{&kFp8, &kInt8, &kInt8Backward};

// Makes a model's linear layers, with their state in one table.
class LinearFactory {
 public:
  LinearFactory(LayerContext& context, const Precision& precision, bool lora, int64_t layers);

  std::unique_ptr<Linear> make(const LinearSpec& spec, Recompute dropped_from);
  void clear_state() const;

 private:
  LayerContext& context_;
  const Precision& precision_;
  bool lora_;
  Tensor state_;
  int64_t made_ = 0;
};

}  // namespace trainer
