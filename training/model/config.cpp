#include "model/config.h"

#include "model/families/family.h"

namespace trainer {

const std::map<std::string, ModelConfig>& model_presets() {
  static const std::map<std::string, ModelConfig> presets{
      // family, vocab, hidden, intermediate, layers, heads, kv_heads, head_dim, tied_embeddings
      {"tiny", {&kQwen3, 256, 128, 384, 4, 2, 1, 64, false}},
      {"qwen3-0.6b", {&kQwen3, 151936, 1024, 3072, 28, 16, 8, 128, true}},
      {"qwen3-1.7b", {&kQwen3, 151936, 2048, 6144, 28, 16, 8, 128, true}},
      {"qwen3-4b", {&kQwen3, 151936, 2560, 9728, 36, 32, 8, 128, true}},
      {"qwen3-8b", {&kQwen3, 151936, 4096, 12288, 36, 32, 8, 128, false}},
  };
  return presets;
}

std::string preset_names() {
  std::string names;
  for (const auto& preset : model_presets()) names += (names.empty() ? "" : ", ") + preset.first;
  return names;
}

}  // namespace trainer
