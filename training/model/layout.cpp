#include "model/layout.h"

#include <utility>

#include "common/text.h"

namespace trainer {
namespace {

std::vector<Parameter> block_parameters(const ModelConfig& config, int64_t layer) {
  const auto named = [&](const char* part) {
    return formatted("model.layers.{}.{}.weight", layer, part);
  };
  const int64_t q_width = config.heads * config.head_dim;
  const int64_t kv_width = config.kv_heads * config.head_dim;
  return {{named("self_attn.q_proj"), {q_width, config.hidden}},
          {named("self_attn.k_proj"), {kv_width, config.hidden}},
          {named("self_attn.v_proj"), {kv_width, config.hidden}},
          {named("self_attn.o_proj"), {config.hidden, q_width}},
          {named("mlp.gate_proj"), {config.intermediate, config.hidden}},
          {named("mlp.up_proj"), {config.intermediate, config.hidden}},
          {named("mlp.down_proj"), {config.hidden, config.intermediate}},
          {named("input_layernorm"), {config.hidden}},
          {named("self_attn.q_norm"), {config.head_dim}},
          {named("self_attn.k_norm"), {config.head_dim}},
          {named("post_attention_layernorm"), {config.hidden}}};
}

// Walks a unit's parameters in order.
class Cursor {
 public:
  Cursor(const Unit& unit, const Tensor& flat) : next_(unit.parameters.begin()), flat_(flat) {}

  // Views the next `count` parameters as one, stacked along their first dimension.
  Tensor take(int count = 1) {
    const int64_t offset = next_->offset;
    Shape shape = next_->shape;
    for (++next_; --count > 0; ++next_) shape[0] += next_->shape[0];
    return flat_.slice(0, offset, element_count(shape)).unflatten(0, shape);
  }

 private:
  std::vector<Parameter>::const_iterator next_;
  Tensor flat_;
};

}  // namespace

ModelLayout::ModelLayout(const ModelConfig& config) {
  const Shape table{config.vocab, config.hidden};
  add_unit({{kEmbeddingName, table}});
  for (int64_t layer = 0; layer < config.layers; ++layer) add_unit(block_parameters(config, layer));

  std::vector<Parameter> head;
  if (!config.tied_embeddings) head.push_back({kHeadName, table});
  head.push_back({"model.norm.weight", {config.hidden}});
  add_unit(std::move(head));
}

void ModelLayout::add_unit(std::vector<Parameter> parameters) {
  Unit unit{.parameters = std::move(parameters), .first_index = parameter_count()};
  for (Parameter& parameter : unit.parameters) {
    parameter.offset = unit.size;
    unit.size += element_count(parameter.shape);
    if (parameter.is_matrix()) unit.matrix_size = unit.size;
  }
  units_.push_back(std::move(unit));
}

int64_t ModelLayout::parameter_count() const {
  return units_.empty() ? 0 : units_.back().first_index + units_.back().size;
}

Tensor ModelLayout::embedding(const Tensor& flat) const {
  return Cursor(units_[kEmbeddingUnit], flat).take();
}

BlockTensors ModelLayout::block(const Tensor& flat) const {
  Cursor cursor(units_[block_unit(0)], flat);
  return {.qkv = cursor.take(3),
          .attention_out = cursor.take(),
          .gate_up = cursor.take(2),
          .down = cursor.take(),
          .attention_norm = cursor.take(),
          .q_norm = cursor.take(),
          .k_norm = cursor.take(),
          .mlp_norm = cursor.take()};
}

HeadTensors ModelLayout::head(const Tensor& flat) const {
  const Unit& unit = units_[head_unit()];
  Cursor cursor(unit, flat);
  return {.projection = unit.matrix_size > 0 ? cursor.take() : Tensor(), .norm = cursor.take()};
}

}  // namespace trainer
