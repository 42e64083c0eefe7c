// Llama: pre-norm blocks of grouped-query attention and a SwiGLU MLP, with no biases.
#include "model/families/family.h"
#include "model/families/rope_config.h"
#include "model/families/window_config.h"

namespace trainer {
namespace {

void read_llama_config(const Section& file, ModelConfig& config) {
  file.allow_only("attention_bias", false);
  file.allow_only("use_sliding_window", false);
  file.allow_only("sliding_window", nullptr);
  read_rope_and_swiglu(file, config);
  read_sliding_layers(file, config, [](int64_t /*layer*/) { return false; });
}

}  // namespace

void read_rope_and_swiglu(const Section& file, ModelConfig& config) {
  file.allow_only("hidden_act", "silu");
  read_rope(file, config);
}

BlockSpec llama_block(const ModelConfig& config, int64_t layer) {
  const int64_t hidden = config.hidden;
  const auto weight = [&](const char* name, int64_t outputs, int64_t inputs) {
    return matrix(in_layer(layer, name), outputs, inputs);
  };
  const auto norm = [&](const char* name) {
    return rms_norm(in_layer(layer, name), hidden, config.norm);
  };
  return {.attention_norm = norm("input_layernorm.weight"),
          .attention = {.qkv = {{weight("self_attn.q_proj.weight", config.q_width(), hidden),
                                 weight("self_attn.k_proj.weight", config.kv_width(), hidden),
                                 weight("self_attn.v_proj.weight", config.kv_width(), hidden)}},
                        .out = {{weight("self_attn.o_proj.weight", hidden, config.q_width())}},
                        .kind = {config.window_of(layer), config.attention_scale},
                        .rope = config.rope_of(layer)},
          .mlp_norm = norm("post_attention_layernorm.weight"),
          .mlp = {.gate_up = {{weight("mlp.gate_proj.weight", config.intermediate, hidden),
                               weight("mlp.up_proj.weight", config.intermediate, hidden)}},
                  .down = {{weight("mlp.down_proj.weight", hidden, config.intermediate)}}}};
}

const Family kLlama{"llama", "LlamaForCausalLM", "{}", read_llama_config, llama_block};

}  // namespace trainer
