// Qwen3: Llama with an RMSNorm of each query head and key head, and Qwen2's sliding windows.
#include "model/families/family.h"

namespace trainer {
namespace {

void read_qwen3_config(const Section& file, ModelConfig& config) {
  file.allow_only("attention_bias", false);
  read_qwen2_config(file, config);
}

}  // namespace

BlockSpec qwen3_block(const ModelConfig& config, int64_t layer) {
  const auto norm = [&](const char* name) {
    return rms_norm(in_layer(layer, name), config.head_dim, config.norm);
  };
  BlockSpec spec = llama_block(config, layer);
  spec.attention.q_norm = norm("self_attn.q_norm.weight");
  spec.attention.k_norm = norm("self_attn.k_norm.weight");
  return spec;
}

const Family kQwen3{"qwen3", "Qwen3ForCausalLM",
                    R"({"head_dim": 128, "sliding_window": 4096, "max_window_layers": 28})",
                    read_qwen3_config, qwen3_block};

}  // namespace trainer
