// A family of models, as transformers' model_type names it. Each has a file in this folder.
#pragma once

#include <array>
#include <string>

#include "formats/json.h"
#include "model/spec.h"

namespace trainer {

constexpr int64_t kMostHeads = 1024;

struct Family {
  const char* model_type;
  const char* architecture;
  // Refuses those of the family's own options that are not implemented. Returns the values that
  // transformers gives to sizes that config.json leaves out; head_dim is otherwise hidden / heads.
  Json (*read_config)(const Section& file);
  BlockSpec (*block)(const ModelConfig& config, int64_t layer);
};

extern const Family kQwen3;
extern const Family kQwen2;
extern const Family kLlama;
inline constexpr std::array kFamilies{&kQwen3, &kQwen2, &kLlama};

// Other families start from Llama's block.
BlockSpec llama_block(const ModelConfig& config, int64_t layer);

// "model.layers.3.mlp.up_proj.weight", from 3 and "mlp.up_proj.weight".
inline std::string in_layer(int64_t layer, const char* name) {
  return formatted("model.layers.{}.{}", layer, name);
}

}  // namespace trainer
