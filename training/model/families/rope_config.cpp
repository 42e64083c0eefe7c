#include "model/families/rope_config.h"

#include <array>
#include <set>

namespace trainer {
namespace {

constexpr double kDefaultTheta = 10000;
constexpr const char* kOriginalLength = "original_max_position_embeddings";
constexpr const char* kSlidingTheta = "rope_local_base_freq";

// In the order of stepfuse_rope_scaling.
const std::vector<std::string>& kind_names() {
  static const std::vector<std::string> names{"default", "linear", "llama3", "yarn"};
  return names;
}

struct NumberField {
  stepfuse_rope_scaling kind;
  const char* key;
  double RopeScaling::*field;
  bool required;
};

constexpr std::array<NumberField, 10> kNumberFields{{
    {STEPFUSE_ROPE_SCALING_LINEAR, "factor", &RopeScaling::factor, true},
    {STEPFUSE_ROPE_SCALING_LLAMA3, "factor", &RopeScaling::factor, true},
    {STEPFUSE_ROPE_SCALING_LLAMA3, "low_freq_factor", &RopeScaling::low_freq_factor, true},
    {STEPFUSE_ROPE_SCALING_LLAMA3, "high_freq_factor", &RopeScaling::high_freq_factor, true},
    {STEPFUSE_ROPE_SCALING_YARN, "factor", &RopeScaling::factor, true},
    {STEPFUSE_ROPE_SCALING_YARN, "beta_fast", &RopeScaling::beta_fast, false},
    {STEPFUSE_ROPE_SCALING_YARN, "beta_slow", &RopeScaling::beta_slow, false},
    {STEPFUSE_ROPE_SCALING_YARN, "attention_factor", &RopeScaling::attention_factor, false},
    {STEPFUSE_ROPE_SCALING_YARN, "mscale", &RopeScaling::mscale, false},
    {STEPFUSE_ROPE_SCALING_YARN, "mscale_all_dim", &RopeScaling::mscale_all_dim, false},
}};

// The scaling's own keys. A number that is 0 was not given.
Json scaling_json(const RopeScaling& scaling) {
  Json json{{"rope_type", kind_names().at(scaling.kind)}};
  for (const NumberField& number : kNumberFields) {
    if (number.kind == scaling.kind && scaling.*number.field != 0)
      json[number.key] = scaling.*number.field;
  }
  if (scaling.original_length > 0) json[kOriginalLength] = scaling.original_length;
  if (!scaling.truncate) json["truncate"] = false;
  return json;
}

RopeScaling read_scaling(const Section& file, const Section& rope) {
  RopeScaling scaling;
  const char* const kind_key = rope.has("rope_type") ? "rope_type" : "type";
  if (rope.has(kind_key)) scaling.kind = rope.choice(kind_key, kind_names());

  std::set<std::string> known{"rope_type", "type", "rope_theta", "partial_rotary_factor"};
  for (const NumberField& number : kNumberFields) {
    if (number.kind != scaling.kind) continue;
    if (number.required && !rope.has(number.key)) rope.reject(number.key, "a positive number");
    scaling.*number.field = rope.positive_number(number.key, scaling.*number.field);
    known.insert(number.key);
  }
  if (scaling.kind == STEPFUSE_ROPE_SCALING_LLAMA3 || scaling.kind == STEPFUSE_ROPE_SCALING_YARN) {
    // transformers looks in this order.
    const Section& holder = file.has(kOriginalLength) || !rope.has(kOriginalLength) ? file : rope;
    const char* const key =
        holder.has(kOriginalLength) ? kOriginalLength : "max_position_embeddings";
    scaling.original_length = holder.integer(key, 1, kMostPositions);
    known.insert(kOriginalLength);
  }
  if (scaling.kind == STEPFUSE_ROPE_SCALING_YARN) {
    scaling.truncate = !rope.has("truncate") || rope.flag("truncate");
    known.insert("truncate");
  }
  if (scaling.high_freq_factor <= scaling.low_freq_factor) {
    rope.reject("high_freq_factor", "greater than low_freq_factor");
  }
  rope.allow_only("partial_rotary_factor", 1);
  rope.allow_only_keys(known);
  return scaling;
}

// A theta among the RoPE's own options overrides the one that is given.
Rope rope_in(const Section& file, const Section& rope, double theta) {
  file.allow_only("partial_rotary_factor", 1);
  file.allow_only("rope_interleaved", false);
  return {rope.positive_number("rope_theta", theta), read_scaling(file, rope)};
}

Json rope_json(const Rope& rope) {
  Json json = scaling_json(rope.scaling);
  json["rope_theta"] = rope.theta;
  return json;
}

}  // namespace

void read_rope(const Section& file, ModelConfig& config) {
  // Where a file has both, transformers takes the older.
  const Section older = file.section("rope_scaling");
  config.rope = rope_in(file, older.empty() ? file.section("rope_parameters") : older,
                        file.positive_number("rope_theta", kDefaultTheta));
}

void read_rope_by_layer_type(const Section& file, ModelConfig& config) {
  file.allow_only(kOriginalLength, nullptr);
  const Section newer = file.section("rope_parameters");
  newer.allow_only_keys({"full_attention", "sliding_attention"});
  config.rope = rope_in(file, newer.section("full_attention"), file.positive_number("rope_theta"));
  config.sliding_rope =
      rope_in(file, newer.section("sliding_attention"), file.positive_number(kSlidingTheta));

  // It scales only the full layers. transformers would mix its keys with those of another scaling.
  const Section older = file.section("rope_scaling");
  if (older.empty()) return;
  const Rope scaled = rope_in(file, older, config.rope.theta);
  if (config.rope.scaling != RopeScaling() && config.rope.scaling != scaled.scaling)
    file.reject("rope_scaling", "the scaling in rope_parameters.full_attention");
  config.rope = scaled;
}

void write_rope(const ModelConfig& config, Json& file) {
  file.erase("rope_scaling");
  if (config.rope.scaling.kind != STEPFUSE_ROPE_SCALING_DEFAULT)
    file["rope_scaling"] = scaling_json(config.rope.scaling);
  file["rope_theta"] = config.rope.theta;
  file["rope_parameters"] = rope_json(config.rope);
  if (!config.sliding_rope) return;
  file[kSlidingTheta] = config.sliding_rope->theta;
  file["rope_parameters"] = {{"full_attention", rope_json(config.rope)},
                             {"sliding_attention", rope_json(*config.sliding_rope)}};
}

std::map<std::string, std::string> rope_values(const ModelConfig& config) {
  return {{"rope_theta", formatted("{}", config.rope.theta)},
          {"rope_scaling", scaling_json(config.rope.scaling).dump()},
          {"RoPE of sliding layers",
           config.sliding_rope ? rope_json(*config.sliding_rope).dump() : "that of the others"},
          {"list of layers without RoPE", Json(config.layers_without_rope).dump()}};
}

}  // namespace trainer
