// What a model is made of, layer by layer. A family writes it; the layout and the layers read it.
#pragma once

#include <array>
#include <compare>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "model/config.h"
#include "model/lora_spec.h"
#include "parameters/layout.h"

namespace trainer {

inline constexpr const char* kEmbeddingName = "model.embed_tokens.weight";
inline constexpr const char* kHeadName = "lm_head.weight";

// Only matrices decay.
Parameter matrix(std::string name, int64_t outputs, int64_t inputs);
Parameter bias(std::string name, int64_t width);

// The adapters of a LinearSpec's targets, as the library's LoRA operators take them.
struct AdapterSpec {
  ParameterStack a;
  ParameterStack b;
  double scaling = 0;
  int64_t unadapted = 0;  // a bit for each layer of the stack that is no target
};

// A family gives the first two fields.
struct LinearSpec {
  ParameterStack weight;
  ParameterStack bias{};
  AdapterSpec adapters{};
  ParameterStack quantized{};  // a QuantizedMatrix, which then takes the weight's place

  [[nodiscard]] int64_t inputs() const { return weight.front().shape[1]; }
  [[nodiscard]] int64_t outputs() const { return outputs_before(weight.size()); }
  // The first output of one of the stack's layers, or 0 if there are not so many.
  [[nodiscard]] int64_t start_of(size_t layer) const {
    return layer < weight.size() ? outputs_before(layer) : 0;
  }
  [[nodiscard]] int64_t outputs_before(size_t layer) const;
};

struct NormSpec {
  ParameterStack gain;
  NormOptions options;

  [[nodiscard]] bool exists() const { return !gain.empty(); }
};

NormSpec rms_norm(std::string name, int64_t width, const NormOptions& options);

// How a layer weighs its keys, in the terms of stepfuse_sdpa_forward_args.
struct AttentionKind {
  int64_t window = 0;
  double scale = 0;

  auto operator<=>(const AttentionKind&) const = default;
};

struct AttentionSpec {
  LinearSpec qkv;
  LinearSpec out;
  AttentionKind kind;
  std::optional<Rope> rope;
  // Of each query head and key head, before RoPE, which they need. A layer has neither, or both
  // with the same options.
  NormSpec q_norm{};
  NormSpec k_norm{};
};

enum class GateKind : uint8_t { kSwiGlu, kGeGluTanh };

struct MlpSpec {
  LinearSpec gate_up;
  GateKind gate = GateKind::kSwiGlu;
  LinearSpec down;
};

// A post-norm is optional, and comes before the residual is added.
struct BlockSpec {
  NormSpec attention_norm;
  AttentionSpec attention;
  NormSpec attention_post_norm{};
  NormSpec mlp_norm;
  MlpSpec mlp;
  NormSpec mlp_post_norm{};
};

struct EmbeddingSpec {
  ParameterStack table;
  int64_t padding_token = -1;  // the lookup gives its row no gradient
  double scale = 1;            // of the rows that it looks up
};

// `Block` is BlockSpec, const or not.
template <class Block>
auto linears_of(Block& block) {
  return std::array{&block.attention.qkv, &block.attention.out, &block.mlp.gate_up,
                    &block.mlp.down};
}

struct ModelSpec {
  // With LoRA only the adapters are trained, and `int8_base` quantises the blocks' matrices.
  explicit ModelSpec(const ModelConfig& config, std::optional<LoraSpec> lora_spec = {},
                     bool int8_base = false);

  // The layout's groups are the embedding, each block, and the head.
  static constexpr size_t kEmbeddingGroup = 0;
  static constexpr size_t block_group(size_t layer) { return 1 + layer; }
  [[nodiscard]] size_t head_group() const { return block_group(blocks.size()); }
  [[nodiscard]] ModelLayout layout() const;
  [[nodiscard]] std::set<AttentionKind> attention_kinds() const;

  std::optional<LoraSpec> lora;
  EmbeddingSpec embedding;
  std::vector<BlockSpec> blocks;
  NormSpec final_norm;
  ParameterStack projection;  // empty where the embedding is tied to it
};

}  // namespace trainer
