#include "model/families/config_file.h"

#include <array>

#include "common/error.h"
#include "formats/json.h"
#include "model/families/family.h"
#include "model/families/rope_config.h"

namespace trainer {
namespace {

struct SizeField {
  const char* key;
  int64_t ModelConfig::*field;
  int64_t most;  // well above any real model, and low enough that no size in bytes overflows
};

constexpr int64_t kMostHidden = 1 << 17;
constexpr int64_t kMostHeads = 1024;
constexpr std::array<SizeField, 7> kSizeFields{{
    {"vocab_size", &ModelConfig::vocab, 1 << 24},
    {"hidden_size", &ModelConfig::hidden, kMostHidden},
    {"intermediate_size", &ModelConfig::intermediate, 1 << 20},
    {"num_hidden_layers", &ModelConfig::layers, kMostLayers},
    {"num_attention_heads", &ModelConfig::heads, kMostHeads},
    {"num_key_value_heads", &ModelConfig::kv_heads, kMostHeads},
    {"head_dim", &ModelConfig::head_dim, 512},
}};

const Family* family_of(const Section& file) {
  if (file.has("text_config")) {
    file.refuse(formatted(
        "model_type is \"{}\", a multimodal model. Save its language model to a folder of its own, "
        "as docs/training.md shows, and train that",
        file.text("model_type")));
  }
  std::vector<std::string> model_types;
  model_types.reserve(kFamilies.size());
  for (const Family* family : kFamilies) model_types.emplace_back(family->model_type);
  return kFamilies.at(file.choice("model_type", model_types));
}

// Options that no family implements.
void refuse_unimplemented_options(const Section& file) {
  file.allow_only("mlp_bias", false);
  file.allow_only("attention_dropout", 0);
  file.allow_only("use_mrope", false);
  file.allow_only("is_causal", true);
  file.allow_only("hidden_dropout", 0);
  // auto_map names code of the model's own, which may compute anything.
  for (const char* key : {"quantization_config", "auto_map", "dual_chunk_attention_config",
                          "attn_logit_softcapping", "final_logit_softcapping"}) {
    file.allow_only(key, nullptr);
  }
}

// A key that holds null keeps it: Mistral's sliding_window is then none, and not the default.
void fill_defaults(const Section& file, const Family& family, Json& json) {
  const Json defaults = Json::parse(family.defaults);
  json.insert(defaults.begin(), defaults.end());
  const int64_t hidden = file.integer("hidden_size", 1, kMostHidden);
  const int64_t heads = file.integer("num_attention_heads", 1, kMostHeads);
  if (!file.has("head_dim")) json["head_dim"] = defaults.value("head_dim", hidden / heads);
  if (!file.has("num_key_value_heads")) json["num_key_value_heads"] = heads;
}

}  // namespace

ModelConfig parse_config(std::string_view text, const std::string& origin) {
  Json json = parse_json_object(text, origin);
  const Section file(json, origin + ": ");
  ModelConfig config;
  config.family = family_of(file);
  refuse_unimplemented_options(file);
  fill_defaults(file, *config.family, json);
  for (const SizeField& size : kSizeFields)
    config.*size.field = file.integer(size.key, 1, size.most);
  if (config.head_dim % 2 != 0) file.reject("head_dim", "even");
  if (config.heads % config.kv_heads != 0) {
    file.reject("num_key_value_heads",
                formatted("a divisor of num_attention_heads, {}", config.heads));
  }

  config.tied_embeddings = file.flag("tie_word_embeddings");
  config.norm.eps = file.positive_number("rms_norm_eps", config.norm.eps);
  if (file.has("pad_token_id")) {
    // A negative id counts from the end, as in torch.nn.Embedding.
    const int64_t id = file.integer("pad_token_id", -config.vocab, config.vocab - 1);
    config.padding_token = id < 0 ? id + config.vocab : id;
  }
  config.family->read_config(file, config);
  return config;
}

std::string config_text(const ModelConfig& config, DType dtype, std::string_view original) {
  Json json = parse_json_object(original, kConfigFileName);
  json["architectures"] = Json::array({config.family->architecture});
  json["model_type"] = config.family->model_type;
  for (const SizeField& size : kSizeFields) json[size.key] = config.*size.field;
  json["tie_word_embeddings"] = config.tied_embeddings;
  json["rms_norm_eps"] = config.norm.eps;
  write_rope(config, json);
  json["dtype"] = json["torch_dtype"] = dtype == kF32   ? "float32"
                                        : dtype == kF16 ? "float16"
                                                        : "bfloat16";
  return json.dump(2) + "\n";
}

std::map<std::string, std::string> config_values(const ModelConfig& config) {
  std::map<std::string, std::string> values{
      {"tie_word_embeddings", formatted("{}", config.tied_embeddings)},
      {"rms_norm_eps", formatted("{}", config.norm.eps)},
      {"model_type", config.family->model_type},
      {"scale of attention", formatted("{}", config.attention_scale)},
      {"sliding_window", config.sliding_layers.empty() ? "null" : std::to_string(config.window)},
      {"list of sliding layers", Json(config.sliding_layers).dump()},
      {"pad_token_id", config.padding_token < 0 ? "null" : std::to_string(config.padding_token)}};
  for (const SizeField& size : kSizeFields) values[size.key] = std::to_string(config.*size.field);
  values.merge(rope_values(config));
  return values;
}

}  // namespace trainer
