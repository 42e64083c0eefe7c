#include "model/families/rope_config.h"

#include <array>
#include <set>

namespace trainer {
namespace {

constexpr double kDefaultTheta = 10000;
constexpr int64_t kMaxLength = int64_t{1} << 40U;
constexpr const char* kOriginalLength = "original_max_position_embeddings";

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
    scaling.original_length = holder.integer(key, 1, kMaxLength);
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

}  // namespace

void read_rope(const Section& file, ModelConfig& config) {
  file.allow_only("partial_rotary_factor", 1);
  file.allow_only("rope_interleaved", false);
  // Where a file has both, transformers takes the older.
  const Section older = file.section("rope_scaling");
  const Section rope = older.empty() ? file.section("rope_parameters") : older;
  config.rope_theta =
      rope.positive_number("rope_theta", file.positive_number("rope_theta", kDefaultTheta));
  config.rope_scaling = read_scaling(file, rope);
}

void write_rope(const ModelConfig& config, Json& file) {
  Json rope = scaling_json(config.rope_scaling);
  file.erase("rope_scaling");
  if (config.rope_scaling.kind != STEPFUSE_ROPE_SCALING_DEFAULT) file["rope_scaling"] = rope;
  file["rope_theta"] = rope["rope_theta"] = config.rope_theta;
  file["rope_parameters"] = rope;
}

std::map<std::string, std::string> rope_values(const ModelConfig& config) {
  return {{"rope_theta", formatted("{}", config.rope_theta)},
          {"rope_scaling", scaling_json(config.rope_scaling).dump()}};
}

}  // namespace trainer
