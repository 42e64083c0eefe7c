#include "checkpoint/config_file.h"

#include <array>

#include "checkpoint/json.h"
#include "common/error.h"

namespace trainer {
namespace {

struct SizeField {
  const char* key;
  int64_t ModelConfig::*field;
  int64_t most;  // well above any real model, and low enough that no size in bytes overflows
};

constexpr std::array<SizeField, 7> kSizeFields{{
    {"vocab_size", &ModelConfig::vocab, 1 << 24},
    {"hidden_size", &ModelConfig::hidden, 1 << 17},
    {"intermediate_size", &ModelConfig::intermediate, 1 << 20},
    {"num_hidden_layers", &ModelConfig::layers, 512},
    {"num_attention_heads", &ModelConfig::heads, 1024},
    {"num_key_value_heads", &ModelConfig::kv_heads, 1024},
    {"head_dim", &ModelConfig::head_dim, 512},
}};

void refuse_unimplemented_options(const Section& file) {
  if (!file.has("model_type")) file.reject("model_type", "\"qwen3\"");
  file.allow_only("model_type", "qwen3");
  file.allow_only("hidden_act", "silu");
  file.allow_only("attention_bias", false);
  file.allow_only("attention_dropout", 0);
  file.allow_only("use_sliding_window", false);
  file.allow_only("quantization_config", nullptr);
  file.allow_only("partial_rotary_factor", 1);
}

double read_rope_theta(const Section& file) {
  constexpr double kTransformersDefault = 10000;
  double theta = file.positive_number("rope_theta", kTransformersDefault);
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    const Section rope = file.section(key);
    rope.allow_only("rope_type", "default");
    rope.allow_only("type", "default");
    rope.allow_only("partial_rotary_factor", 1);
    theta = rope.positive_number("rope_theta", theta);
  }
  return theta;
}

}  // namespace

ModelConfig parse_config(std::string_view text, const std::string& origin) {
  Json json = parse_json_object(text, origin);
  json.emplace("head_dim", 128);  // Qwen3's default, whatever the hidden size
  const Section file(json, origin + ": ");
  refuse_unimplemented_options(file);

  ModelConfig config;
  for (const SizeField& size : kSizeFields)
    config.*size.field = file.integer(size.key, 1, size.most);
  if (config.head_dim % 2 != 0) file.reject("head_dim", "even");
  if (config.heads % config.kv_heads != 0) {
    file.reject("num_key_value_heads",
                formatted("a divisor of num_attention_heads, {}", config.heads));
  }
  for (const Json& type : member(json, "layer_types")) {
    if (type != "full_attention") {
      fail("{}: layer_types holds {}, which is not supported", origin, type.dump());
    }
  }

  config.tied_embeddings = file.flag("tie_word_embeddings");
  config.norm_eps = file.positive_number("rms_norm_eps", config.norm_eps);
  config.rope_theta = read_rope_theta(file);
  if (file.has("pad_token_id")) {
    // A negative id counts from the end, as in torch.nn.Embedding.
    const int64_t id = file.integer("pad_token_id", -config.vocab, config.vocab - 1);
    config.padding_token = id < 0 ? id + config.vocab : id;
  }
  return config;
}

std::string config_text(const ModelConfig& config, DType dtype, std::string_view original) {
  Json json = parse_json_object(original, kConfigFileName);
  json["architectures"] = Json::array({"Qwen3ForCausalLM"});
  json["model_type"] = "qwen3";
  for (const SizeField& size : kSizeFields) json[size.key] = config.*size.field;
  json["tie_word_embeddings"] = config.tied_embeddings;
  json["rms_norm_eps"] = config.norm_eps;
  json["rope_theta"] = config.rope_theta;
  json["rope_parameters"] = {{"rope_type", "default"}, {"rope_theta", config.rope_theta}};
  json["dtype"] = json["torch_dtype"] = dtype == kF32 ? "float32" : "bfloat16";
  return json.dump(2) + "\n";
}

std::map<std::string, std::string> config_values(const ModelConfig& config) {
  std::map<std::string, std::string> values{
      {"tie_word_embeddings", formatted("{}", config.tied_embeddings)},
      {"rms_norm_eps", formatted("{}", config.norm_eps)},
      {"rope_theta", formatted("{}", config.rope_theta)},
      {"pad_token_id", config.padding_token < 0 ? "null" : std::to_string(config.padding_token)}};
  for (const SizeField& size : kSizeFields) values[size.key] = std::to_string(config.*size.field);
  return values;
}

}  // namespace trainer
