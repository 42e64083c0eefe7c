// Qwen3: Llama with an RMSNorm of each query head and key head.
#include "model/families/family.h"

namespace trainer {
namespace {

void check_config(const Section& file, Json& defaults) {
  constexpr int64_t kHeadDim = 128;
  file.allow_only("attention_bias", false);
  defaults["head_dim"] = kHeadDim;
}

BlockSpec block(const ModelConfig& config, int64_t layer) {
  BlockSpec spec = llama_block(config, layer);
  spec.attention.q_norm = {norm_gain(in_layer(layer, "self_attn.q_norm.weight"), config.head_dim)};
  spec.attention.k_norm = {norm_gain(in_layer(layer, "self_attn.k_norm.weight"), config.head_dim)};
  spec.attention.qk_norm_eps = config.norm_eps;
  return spec;
}

}  // namespace

const Family kQwen3{"qwen3", "Qwen3ForCausalLM", check_config, block};

}  // namespace trainer
