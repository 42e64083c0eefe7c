#include "model/families/config_file.h"

#include "helpers.h"

namespace trainer {
namespace {

// A key in `members` overrides the same key before it.
std::string config_with(const std::string& members) {
  return R"({"model_type": "qwen3", "vocab_size": 100, "hidden_size": 32, "intermediate_size": 48,
             "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, )" +
         members + "}";
}

ModelConfig parse_with(const std::string& members) {
  return parse_config(config_with(members), "config.json");
}

TEST(ConfigFile, ReadsRopeThetaFromEitherVersion) {
  EXPECT_EQ(parse_with(R"("rope_theta": 500000, "rope_scaling": null)").rope.theta, 5e5);
  EXPECT_EQ(
      parse_with(R"("rope_parameters": {"rope_type": "default", "rope_theta": 2e4})").rope.theta,
      2e4);
}

TEST(ConfigFile, HasTheDefaultsOfTransformers) {
  const ModelConfig config = parse_with(R"("attention_dropout": 0.0, "pad_token_id": null)");
  EXPECT_EQ(config.head_dim, 128);
  EXPECT_EQ(config.rope.theta, 10000);
  EXPECT_EQ(config.norm.eps, 1e-6);
  EXPECT_EQ(config.padding_token, -1);
  EXPECT_FALSE(config.tied_embeddings);
}

TEST(ConfigFile, TellsAnAbsentWindowFromANullOne) {
  EXPECT_EQ(parse_with(R"("model_type": "mistral")").window_of(0), 4096);
  EXPECT_EQ(parse_with(R"("model_type": "mistral", "sliding_window": null)").window_of(0), 0);
}

TEST(ConfigFile, AcceptsAByteOrderMarkAndCrlf) {
  const std::string text = "\xef\xbb\xbf" + config_with("\r\n\"head_dim\": 16\r\n");
  EXPECT_EQ(parse_config(text, "config.json").head_dim, 16);
}

TEST(ConfigFile, NamesEachFault) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"("model_type": "gemma")", R"(model_type is "gemma")"},
      {R"("model_type": null)", "model_type is missing"},
      {R"("vocab_size": null)", "vocab_size is missing"},
      {R"("hidden_size": "32")", R"(hidden_size is "32")"},
      {R"("hidden_size": 0)", "hidden_size is 0"},
      {R"("num_hidden_layers": 18446744073709551615)", "num_hidden_layers is 1844"},
      {R"("head_dim": 15)", "must be even"},
      {R"("head_dim": 514)", "from 1 to 512"},
      {R"("num_key_value_heads": 3)", "a divisor of num_attention_heads"},
      {R"("rms_norm_eps": -1)", "rms_norm_eps is -1"},
      {R"("pad_token_id": 100)", "pad_token_id is 100"},
      {R"("tie_word_embeddings": "yes")", "true or false"},
      {R"("attention_bias": true)", "attention_bias is true, which is not supported"},
      {R"("attention_dropout": 0.1)", "attention_dropout"},
      {R"("hidden_act": "gelu")", "hidden_act"},
      {R"("model_type": "llama", "use_sliding_window": true)", "use_sliding_window"},
      {R"("use_sliding_window": true, "sliding_window": 0)", "sliding_window is 0"},
      {R"("use_sliding_window": true, "layer_types": ["full_attention"])", "a list of 2"},
      {R"("layer_types": ["full_attention", "linear_attention"])", "linear_attention"},
      {R"("layer_types": "full_attention")", "must be a list"},
      {R"("layer_types": ["full_attention", "sliding_attention"])", "layer_types"},
      {R"("auto_map": {"AutoModel": "custom.Model"})", "auto_map"},
      {R"("attn_logit_softcapping": 50)", "attn_logit_softcapping"},
      {R"("quantization_config": {})", "quantization_config"},
      {R"("model_type": "llama", "mlp_bias": true)", "mlp_bias"},
      {R"("rope_scaling": {"type": "dynamic"})", R"(rope_scaling.type is "dynamic")"},
      {R"("rope_parameters": {"rope_type": "linear"})", "rope_parameters.factor is missing"},
      {R"("rope_scaling": {"type": "linear", "factor": 2, "alpha": 3})", "rope_scaling.alpha"},
      {R"("rope_parameters": 3)", "must be an object"},
      {"", "not valid JSON"}};
  for (const auto& fault : cases) {
    EXPECT_THAT([&] { parse_with(fault.first); }, fails_with(fault.second));
  }
}

TEST(ConfigFile, WritingKeepsTheFamilyAndItsScaling) {
  const std::string original = config_with(R"("model_type": "llama", "max_position_embeddings": 64,
      "rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 16, "truncate": false})");
  const ModelConfig config = parse_config(original, "config.json");
  EXPECT_EQ(config.head_dim, 8);
  EXPECT_EQ(config.rope.scaling.original_length, 64);
  EXPECT_EQ(config.rope.scaling.beta_fast, 16);
  EXPECT_EQ(config_values(parse_config(config_text(config, kF32, original), "config.json")),
            config_values(config));
}

TEST(ConfigFile, WritingKeepsOtherKeysAndUpdatesTheDtype) {
  const std::string original = config_with(R"("eos_token_id": 7, "torch_dtype": "float16")");
  const std::string text = config_text(parse_config(original, "config.json"), kBF16, original);
  EXPECT_THAT(text, testing::HasSubstr(R"("eos_token_id": 7)"));
  EXPECT_THAT(text, testing::HasSubstr(R"("torch_dtype": "bfloat16")"));
  EXPECT_EQ(parse_config(text, "config.json").kv_heads, 2);
}

}  // namespace
}  // namespace trainer
