// Qwen2 and Qwen2.5: Llama with biases on q, k and v.
#include "model/families/family.h"

namespace trainer {
namespace {

// Qwen2 has its biases whatever attention_bias says, and use_sliding_window, which no family may
// set, turns its sliding_window off.
void check_config(const Section& /*file*/, Json& /*defaults*/) {}

BlockSpec block(const ModelConfig& config, int64_t layer) {
  BlockSpec spec = llama_block(config, layer);
  spec.attention.qkv.bias = {bias(in_layer(layer, "self_attn.q_proj.bias"), config.q_width()),
                             bias(in_layer(layer, "self_attn.k_proj.bias"), config.kv_width()),
                             bias(in_layer(layer, "self_attn.v_proj.bias"), config.kv_width())};
  return spec;
}

}  // namespace

const Family kQwen2{"qwen2", "Qwen2ForCausalLM", check_config, block};

}  // namespace trainer
