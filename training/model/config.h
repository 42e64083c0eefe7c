#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace trainer {

// A dense Qwen3.
struct ModelConfig {
  int64_t vocab = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  bool tied_embeddings = false;
  double rope_theta = 1e6;
  double norm_eps = 1e-6;
  int64_t padding_token = -1;  // its embedding gets no gradient from the lookup
};

// By the name that --model takes.
const std::map<std::string, ModelConfig>& model_presets();
// Separated by commas.
std::string preset_names();

}  // namespace trainer
