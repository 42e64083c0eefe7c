#include "checkpoint/config_file.h"

#include <array>
#include <utility>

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

// Checked access to one object of the file. A key that holds null counts as absent.
class Section {
 public:
  Section(const Json& json, std::string prefix) : json_(json), prefix_(std::move(prefix)) {}

  [[nodiscard]] bool has(const char* key) const { return !member(json_, key).is_null(); }

  [[nodiscard]] Section section(const char* key) const {
    if (has(key) && !member(json_, key).is_object()) reject(key, "an object");
    return {member(json_, key), formatted("{}{}.", prefix_, key)};
  }

  [[nodiscard]] int64_t integer(const char* key, int64_t least, int64_t most) const {
    const Json& value = member(json_, key);
    if (!value.is_number_integer() || value.get<double>() < static_cast<double>(least) ||
        value.get<double>() > static_cast<double>(most)) {
      reject(key, formatted("a whole number from {} to {}", least, most));
    }
    return value.get<int64_t>();
  }

  [[nodiscard]] double positive_number(const char* key, double fallback) const {
    if (!has(key)) return fallback;
    const Json& value = member(json_, key);
    if (!value.is_number() || value.get<double>() <= 0) reject(key, "a positive number");
    return value.get<double>();
  }

  [[nodiscard]] bool flag(const char* key) const {
    if (has(key) && !member(json_, key).is_boolean()) reject(key, "true or false");
    return member(json_, key) == true;
  }

  void allow_only(const char* key, const Json& supported) const {
    if (!has(key) || member(json_, key) == supported) return;
    fail("{}{} is {}, which is not supported; only {} is", prefix_, key, member(json_, key).dump(),
         supported.dump());
  }

  [[noreturn]] void reject(const char* key, const std::string& expected) const {
    fail("{}{} is {}, but must be {}", prefix_, key,
         has(key) ? member(json_, key).dump() : "missing", expected);
  }

 private:
  const Json& json_;
  std::string prefix_;
};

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

}  // namespace trainer
