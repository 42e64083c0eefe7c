#pragma once

#include <stepfuse.h>

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

namespace trainer {

struct Family;

// Well above any real model's.
inline constexpr int64_t kMostLayers = 512;
inline constexpr int64_t kMostPositions = int64_t{1} << 40U;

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

  auto operator<=>(const RopeScaling&) const = default;
};

struct Rope {
  double theta = 1e6;
  RopeScaling scaling{};

  auto operator<=>(const Rope&) const = default;
};

// Fields of stepfuse_rms_norm_forward_args, with Llama's values.
struct NormOptions {
  double eps = 1e-6;
  double weight_offset = 0;
  stepfuse_norm_rounding rounding = STEPFUSE_NORM_ROUND_LLAMA;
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
  int64_t padding_token = -1;  // its embedding gets no gradient from the lookup
  double embedding_scale = 1;
  NormOptions norm{};
  double attention_scale = 0;  // 0 means 1 / sqrt(head_dim)
  int64_t window = 0;          // of the sliding layers
  std::set<int64_t> sliding_layers{};
  Rope rope{};
  std::optional<Rope> sliding_rope{};  // if the sliding layers have their own
  std::set<int64_t> layers_without_rope{};

  [[nodiscard]] int64_t q_width() const { return heads * head_dim; }
  [[nodiscard]] int64_t kv_width() const { return kv_heads * head_dim; }
  [[nodiscard]] int64_t window_of(int64_t layer) const {
    return sliding_layers.contains(layer) ? window : 0;
  }
  [[nodiscard]] std::optional<Rope> rope_of(int64_t layer) const {
    if (layers_without_rope.contains(layer)) return {};
    return sliding_layers.contains(layer) ? sliding_rope.value_or(rope) : rope;
  }
};

// By the name that --model takes.
const std::map<std::string, ModelConfig>& model_presets();
// Separated by commas.
std::string preset_names();

}  // namespace trainer
