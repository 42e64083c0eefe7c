// What a model is made of, layer by layer. A family writes it; the layout and the layers read it.
#pragma once

#include <string>
#include <vector>

#include "model/config.h"
#include "parameters/layout.h"

namespace trainer {

inline constexpr const char* kEmbeddingName = "model.embed_tokens.weight";
inline constexpr const char* kHeadName = "lm_head.weight";

// The three kinds of parameter. Only matrices decay.
Parameter matrix(std::string name, int64_t outputs, int64_t inputs);
Parameter norm_gain(std::string name, int64_t width);
Parameter bias(std::string name, int64_t width);

struct LinearSpec {
  ParameterStack weight;
  ParameterStack bias{};
};

struct NormSpec {
  ParameterStack gain;
  double eps = 0;
};

struct AttentionSpec {
  LinearSpec qkv;
  LinearSpec out;
  // An RMSNorm of each query head and key head, before RoPE. A model has both or neither.
  ParameterStack q_norm{};
  ParameterStack k_norm{};
  double qk_norm_eps = 0;
};

struct MlpSpec {
  ParameterStack gate_up;
  ParameterStack down;
};

struct BlockSpec {
  NormSpec attention_norm;
  AttentionSpec attention;
  NormSpec mlp_norm;
  MlpSpec mlp;
};

struct ModelSpec {
  explicit ModelSpec(const ModelConfig& config);

  // The layout's groups are the embedding, each block, and the head.
  static constexpr size_t kEmbeddingGroup = 0;
  static constexpr size_t block_group(size_t layer) { return 1 + layer; }
  [[nodiscard]] size_t head_group() const { return block_group(blocks.size()); }
  [[nodiscard]] ModelLayout layout() const;

  ParameterStack embedding;
  std::vector<BlockSpec> blocks;
  NormSpec final_norm;
  ParameterStack projection;  // empty where the embedding is tied to it
};

}  // namespace trainer
