#pragma once

#include <stepfuse.h>

#include <cstdint>
#include <map>
#include <string>

namespace trainer {

struct Family;

// The fields of stepfuse_rope_table_args, with its defaults.
struct RopeScaling {
  stepfuse_rope_scaling kind = STEPFUSE_ROPE_SCALING_DEFAULT;
  int64_t original_length = 0;
  double factor = 1;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  double beta_fast = 32;
  double beta_slow = 1;
  double attention_factor = 0;
  double mscale = 0;
  double mscale_all_dim = 0;
  bool truncate = true;
};

// A dense decoder.
struct ModelConfig {
  const Family* family = nullptr;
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
  RopeScaling rope_scaling{};

  [[nodiscard]] int64_t q_width() const { return heads * head_dim; }
  [[nodiscard]] int64_t kv_width() const { return kv_heads * head_dim; }
};

// By the name that --model takes.
const std::map<std::string, ModelConfig>& model_presets();
// Separated by commas.
std::string preset_names();

}  // namespace trainer
