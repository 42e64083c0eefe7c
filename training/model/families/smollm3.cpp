// SmolLM3: Llama with no RoPE in some layers, which may have a sliding window.
#include "model/families/family.h"
#include "model/families/window_config.h"

namespace trainer {
namespace {

constexpr const char* kSmolLm3Defaults = R"({
  "num_key_value_heads": 4, "tie_word_embeddings": true, "pad_token_id": 128004,
  "rope_theta": 2e6, "no_rope_layer_interval": 4})";

bool has_rope(const Section& file, int64_t layer) {
  // Despite its name, this list has a 1 where a layer has RoPE.
  constexpr const char* kKey = "no_rope_layers";
  if (!file.has(kKey))
    return (layer + 1) % file.integer("no_rope_layer_interval", 1, kMostLayers) != 0;
  const Json& list = file.list(kKey);
  if (layer >= std::ssize(list) || (list[layer] != 0 && list[layer] != 1))
    file.reject(kKey, "a 0 or a 1 for each layer");
  return list[layer] == 1;
}

void read_smollm3_config(const Section& file, ModelConfig& config) {
  file.allow_only("attention_bias", false);
  read_rope_and_swiglu(file, config);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    if (!has_rope(file, layer)) config.layers_without_rope.insert(layer);
  }
  if (file.flag("use_sliding_window")) read_window(file, config);
  read_sliding_layers(file, config, [&](int64_t layer) { return !has_rope(file, layer); });
}

}  // namespace

const Family kSmolLm3{"smollm3", "SmolLM3ForCausalLM", kSmolLm3Defaults, read_smollm3_config,
                      llama_block};

}  // namespace trainer
