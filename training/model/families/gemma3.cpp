// Gemma 3, for text: Qwen3's block with GeGLU, and a norm after attention and after the MLP. Most
// layers have a sliding window and a RoPE of their own.
#include <cmath>

#include "model/families/family.h"
#include "model/families/rope_config.h"
#include "model/families/window_config.h"

namespace trainer {
namespace {

constexpr const char* kGemma3Defaults = R"({
  "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": true, "pad_token_id": 0,
  "rope_theta": 1e6, "rope_local_base_freq": 1e4, "query_pre_attn_scalar": 256,
  "sliding_window": 4096, "sliding_window_pattern": 6})";

void read_gemma3_config(const Section& file, ModelConfig& config) {
  file.allow_only("hidden_activation", "gelu_pytorch_tanh");
  file.allow_only("attention_bias", false);
  file.allow_only("use_bidirectional_attention", false);
  config.norm.weight_offset = 1;
  config.norm.rounding = STEPFUSE_NORM_ROUND_ONCE;
  config.embedding_scale = std::sqrt(static_cast<double>(config.hidden));
  config.attention_scale = 1 / std::sqrt(file.positive_number("query_pre_attn_scalar"));
  read_rope_by_layer_type(file, config);
  config.window = file.integer("sliding_window", 1, kMostPositions);
  read_sliding_layers(file, config, [&](int64_t layer) {
    return (layer + 1) % file.integer("sliding_window_pattern", 1, kMostLayers) != 0;
  });
}

BlockSpec gemma3_block(const ModelConfig& config, int64_t layer) {
  const auto norm = [&](const char* name) {
    return rms_norm(in_layer(layer, name), config.hidden, config.norm);
  };
  BlockSpec spec = qwen3_block(config, layer);
  spec.attention_post_norm = norm("post_attention_layernorm.weight");
  spec.mlp_norm = norm("pre_feedforward_layernorm.weight");
  spec.mlp.gate = GateKind::kGeGluTanh;
  spec.mlp_post_norm = norm("post_feedforward_layernorm.weight");
  return spec;
}

}  // namespace

const Family kGemma3{"gemma3_text", "Gemma3ForCausalLM", kGemma3Defaults, read_gemma3_config,
                     gemma3_block};

}  // namespace trainer
