// Qwen2 and Qwen2.5: Llama with biases on q, k and v, and perhaps a sliding window in its later
// layers.
#include "model/families/family.h"
#include "model/families/window_config.h"

namespace trainer {
namespace {

// It has its biases whatever attention_bias says.
BlockSpec qwen2_block(const ModelConfig& config, int64_t layer) {
  BlockSpec spec = llama_block(config, layer);
  spec.attention.qkv.bias = {bias(in_layer(layer, "self_attn.q_proj.bias"), config.q_width()),
                             bias(in_layer(layer, "self_attn.k_proj.bias"), config.kv_width()),
                             bias(in_layer(layer, "self_attn.v_proj.bias"), config.kv_width())};
  return spec;
}

}  // namespace

void read_qwen2_config(const Section& file, ModelConfig& config) {
  read_rope_and_swiglu(file, config);
  if (file.flag("use_sliding_window")) read_window(file, config);
  read_sliding_layers(file, config, [&](int64_t layer) {
    return layer >= file.integer("max_window_layers", 0, kMostLayers);
  });
}

const Family kQwen2{"qwen2", "Qwen2ForCausalLM",
                    R"({"sliding_window": 4096, "max_window_layers": 28})", read_qwen2_config,
                    qwen2_block};

}  // namespace trainer
