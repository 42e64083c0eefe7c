// Qwen3: Llama with an RMSNorm of each query head and key head.
#include "model/families/family.h"

namespace trainer {
namespace {

Json read_qwen3_config(const Section& file) {
  constexpr int64_t kHeadDim = 128;
  file.allow_only("attention_bias", false);
  return {{"head_dim", kHeadDim}};
}

BlockSpec qwen3_block(const ModelConfig& config, int64_t layer) {
  BlockSpec spec = llama_block(config, layer);
  spec.attention.q_norm = {norm_gain(in_layer(layer, "self_attn.q_norm.weight"), config.head_dim)};
  spec.attention.k_norm = {norm_gain(in_layer(layer, "self_attn.k_norm.weight"), config.head_dim)};
  spec.attention.qk_norm_eps = config.norm_eps;
  return spec;
}

}  // namespace

const Family kQwen3{"qwen3", "Qwen3ForCausalLM", read_qwen3_config, qwen3_block};

}  // namespace trainer
