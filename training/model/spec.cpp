#include "model/spec.h"

#include <utility>

#include "model/families/family.h"
#include "parameters/quantized_matrix.h"

namespace trainer {
namespace {

std::vector<Parameter> joined(const std::vector<ParameterStack>& stacks) {
  std::vector<Parameter> all;
  for (const ParameterStack& stack : stacks) all.insert(all.end(), stack.begin(), stack.end());
  return all;
}

// "model.layers.3.mlp.up_proj", from the name of its weight.
std::string module_of(const Parameter& weight) {
  return weight.name.substr(0, weight.name.rfind('.'));
}

void adapt(LinearSpec& linear, const LoraSpec& lora, bool int8_base) {
  AdapterSpec& adapters = linear.adapters;
  adapters.scaling = lora.scaling();
  for (size_t layer = 0; layer < linear.weight.size(); ++layer) {
    const Parameter& weight = linear.weight[layer];
    const std::string module = module_of(weight);
    if (!lora.targets.contains(module.substr(module.rfind('.') + 1))) {
      adapters.unadapted |= int64_t{1} << layer;
      continue;
    }
    adapters.a.push_back({.name = module + ".lora_A.weight",
                          .shape = {lora.rank, weight.shape[1]},
                          .initializer = Initializer::kUniform,
                          .dtype = kF32});
    adapters.b.push_back({.name = module + ".lora_B.weight",
                          .shape = {weight.shape[0], lora.rank},
                          .initializer = Initializer::kZeros,
                          .dtype = kF32});
  }
  if (!int8_base) return;
  linear.quantized = {{.name = module_of(linear.weight.front()) + ".quantized",
                       .shape = {QuantizedMatrix{linear.outputs(), linear.inputs()}.bytes()},
                       .dtype = kI8}};
}

const ParameterStack& stored_weight(const LinearSpec& linear) {
  return linear.quantized.empty() ? linear.weight : linear.quantized;
}

}  // namespace

int64_t LinearSpec::outputs_before(size_t layer) const {
  int64_t count = 0;
  for (size_t earlier = 0; earlier < layer; ++earlier) count += weight[earlier].shape[0];
  return count;
}

Parameter matrix(std::string name, int64_t outputs, int64_t inputs) {
  return {std::move(name), {outputs, inputs}, Initializer::kNormal, /*decays=*/true};
}

NormSpec rms_norm(std::string name, int64_t width, const NormOptions& options) {
  // With its offset, the gain starts as 1.
  const Initializer start = options.weight_offset == 0 ? Initializer::kOnes : Initializer::kZeros;
  return {{{std::move(name), {width}, start, /*decays=*/false}}, options};
}

Parameter bias(std::string name, int64_t width) {
  return {std::move(name), {width}, Initializer::kZeros, /*decays=*/false};
}

ModelSpec::ModelSpec(const ModelConfig& config, std::optional<LoraSpec> lora_spec, bool int8_base)
    : lora(std::move(lora_spec)),
      embedding{{matrix(kEmbeddingName, config.vocab, config.hidden)},
                config.padding_token,
                config.embedding_scale},
      final_norm(rms_norm("model.norm.weight", config.hidden, config.norm)) {
  for (int64_t layer = 0; layer < config.layers; ++layer)
    blocks.push_back(config.family->block(config, layer));
  if (!config.tied_embeddings) projection = {matrix(kHeadName, config.vocab, config.hidden)};
  if (!lora) return;
  for (BlockSpec& block : blocks) {
    for (LinearSpec* linear : linears_of(block)) adapt(*linear, *lora, int8_base);
  }
}

ModelLayout ModelSpec::layout() const {
  std::vector<std::vector<Parameter>> groups{embedding.table};
  for (const BlockSpec& block : blocks) {
    const AttentionSpec& attention = block.attention;
    groups.push_back(
        joined({block.attention_norm.gain, stored_weight(attention.qkv), attention.qkv.bias,
                attention.q_norm.gain, attention.k_norm.gain, stored_weight(attention.out),
                attention.out.bias, block.attention_post_norm.gain, block.mlp_norm.gain,
                stored_weight(block.mlp.gate_up), stored_weight(block.mlp.down),
                block.mlp_post_norm.gain}));
  }
  groups.push_back(joined({final_norm.gain, projection}));
  if (!lora) return ModelLayout(groups);

  for (auto& group : groups) {
    for (Parameter& parameter : group) parameter.trained = false;
  }
  for (size_t layer = 0; layer < blocks.size(); ++layer) {
    auto& group = groups[block_group(layer)];
    for (const LinearSpec* linear : linears_of(blocks[layer]))
      group = joined({group, linear->adapters.a, linear->adapters.b});
  }
  return ModelLayout(groups);
}

std::set<AttentionKind> ModelSpec::attention_kinds() const {
  std::set<AttentionKind> kinds;
  for (const BlockSpec& block : blocks) kinds.insert(block.attention.kind);
  return kinds;
}

}  // namespace trainer
