#include "model/spec.h"

#include <utility>

#include "model/families/family.h"

namespace trainer {
namespace {

std::vector<Parameter> joined(const std::vector<ParameterStack>& stacks) {
  std::vector<Parameter> all;
  for (const ParameterStack& stack : stacks) all.insert(all.end(), stack.begin(), stack.end());
  return all;
}

}  // namespace

Parameter matrix(std::string name, int64_t outputs, int64_t inputs) {
  return {std::move(name), {outputs, inputs}, Initializer::kNormal, /*decays=*/true};
}

Parameter norm_gain(std::string name, int64_t width) {
  return {std::move(name), {width}, Initializer::kOnes, /*decays=*/false};
}

Parameter bias(std::string name, int64_t width) {
  return {std::move(name), {width}, Initializer::kZeros, /*decays=*/false};
}

ModelSpec::ModelSpec(const ModelConfig& config)
    : embedding{matrix(kEmbeddingName, config.vocab, config.hidden)},
      final_norm{{norm_gain("model.norm.weight", config.hidden)}, config.norm_eps} {
  for (int64_t layer = 0; layer < config.layers; ++layer)
    blocks.push_back(config.family->block(config, layer));
  if (!config.tied_embeddings) projection = {matrix(kHeadName, config.vocab, config.hidden)};
}

ModelLayout ModelSpec::layout() const {
  std::vector<std::vector<Parameter>> groups{embedding};
  for (const auto& [attention_norm, attention, mlp_norm, mlp] : blocks) {
    groups.push_back(joined({attention_norm.gain, attention.qkv.weight, attention.qkv.bias,
                             attention.q_norm, attention.k_norm, attention.out.weight,
                             attention.out.bias, mlp_norm.gain, mlp.gate_up, mlp.down}));
  }
  groups.push_back(joined({final_norm.gain, projection}));
  return ModelLayout(groups);
}

}  // namespace trainer
