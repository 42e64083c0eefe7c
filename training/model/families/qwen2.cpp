// Qwen2 and Qwen2.5: Llama with biases on q, k and v.
#include "model/families/family.h"

namespace trainer {
namespace {

// Qwen2 has its biases whatever attention_bias says, and use_sliding_window, which no family may
// set, turns its sliding_window off.
Json read_qwen2_config(const Section& /*file*/) { return Json::object(); }

BlockSpec qwen2_block(const ModelConfig& config, int64_t layer) {
  BlockSpec spec = llama_block(config, layer);
  spec.attention.qkv.bias = {bias(in_layer(layer, "self_attn.q_proj.bias"), config.q_width()),
                             bias(in_layer(layer, "self_attn.k_proj.bias"), config.kv_width()),
                             bias(in_layer(layer, "self_attn.v_proj.bias"), config.kv_width())};
  return spec;
}

}  // namespace

const Family kQwen2{"qwen2", "Qwen2ForCausalLM", read_qwen2_config, qwen2_block};

}  // namespace trainer
