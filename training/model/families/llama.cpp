// Llama: pre-norm blocks of grouped-query attention and a SwiGLU MLP, with no biases.
#include "model/families/family.h"

namespace trainer {
namespace {

Json read_llama_config(const Section& file) {
  file.allow_only("attention_bias", false);
  file.allow_only("sliding_window", nullptr);
  return {{"num_key_value_heads", file.integer("num_attention_heads", 1, kMostHeads)}};
}

}  // namespace

BlockSpec llama_block(const ModelConfig& config, int64_t layer) {
  const int64_t hidden = config.hidden;
  const auto weight = [&](const char* name, int64_t outputs, int64_t inputs) {
    return matrix(in_layer(layer, name), outputs, inputs);
  };
  const auto norm = [&](const char* name) {
    return NormSpec{{norm_gain(in_layer(layer, name), hidden)}, config.norm_eps};
  };
  return {.attention_norm = norm("input_layernorm.weight"),
          .attention = {.qkv = {{weight("self_attn.q_proj.weight", config.q_width(), hidden),
                                 weight("self_attn.k_proj.weight", config.kv_width(), hidden),
                                 weight("self_attn.v_proj.weight", config.kv_width(), hidden)}},
                        .out = {{weight("self_attn.o_proj.weight", hidden, config.q_width())}}},
          .mlp_norm = norm("post_attention_layernorm.weight"),
          .mlp = {.gate_up = {{weight("mlp.gate_proj.weight", config.intermediate, hidden),
                               weight("mlp.up_proj.weight", config.intermediate, hidden)}},
                  .down = {{weight("mlp.down_proj.weight", hidden, config.intermediate)}}}};
}

const Family kLlama{"llama", "LlamaForCausalLM", read_llama_config, llama_block};

}  // namespace trainer
