// A family of models, as transformers' model_type names it. Each has a file in this folder.
#pragma once

#include <array>
#include <string>

#include "formats/json.h"
#include "model/spec.h"

namespace trainer {

struct Family {
  const char* model_type;
  const char* architecture;
  // A JSON object: what transformers gives to keys that config.json leaves out, where that is not
  // what it gives to Llama's.
  const char* defaults;
  // Reads the family's own options, and refuses those that are not implemented. `config` already
  // has what all families share.
  void (*read_config)(const Section& file, ModelConfig& config);
  BlockSpec (*block)(const ModelConfig& config, int64_t layer);
};

extern const Family kQwen3;
extern const Family kQwen2;
extern const Family kLlama;
extern const Family kMistral;
extern const Family kGemma3;
extern const Family kSmolLm3;
inline constexpr std::array kFamilies{&kQwen3, &kQwen2, &kLlama, &kMistral, &kGemma3, &kSmolLm3};

// What other families start from.
void read_rope_and_swiglu(const Section& file, ModelConfig& config);
void read_qwen2_config(const Section& file, ModelConfig& config);
BlockSpec llama_block(const ModelConfig& config, int64_t layer);
BlockSpec qwen3_block(const ModelConfig& config, int64_t layer);

// "model.layers.3.mlp.up_proj.weight", from 3 and "mlp.up_proj.weight".
inline std::string in_layer(int64_t layer, const char* name) {
  return formatted("model.layers.{}.{}", layer, name);
}

}  // namespace trainer
