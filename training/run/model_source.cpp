#include "run/model_source.h"

#include <utility>

#include "checkpoint/adapter.h"
#include "formats/json.h"
#include "model/families/config_file.h"

namespace trainer {

ModelSource ModelSource::open(const Options& options) {
  if (options.model_is_preset) {
    return {model_presets().at(options.model), std::make_unique<RandomWeights>(options.seed)};
  }
  if (!is_directory(Path(options.model))) {
    fail(
        "--model {} is neither a folder nor a preset ({}). A preset has random weights; to "
        "fine-tune, fetch a model with `hf download NAME --local-dir DIR` and give that folder",
        options.model, preset_names());
  }
  if (const Path inner = Path(options.model) / "model";
      !exists(Path(options.model) / kConfigFileName) && is_regular_file(inner / kConfigFileName)) {
    fail("--model {} is a run's folder; its model is {}", options.model, inner.string());
  }
  if (const Path inner = Path(options.model) / "adapter";
      !exists(Path(options.model) / kConfigFileName) &&
      is_regular_file(inner / kAdapterConfigFileName)) {
    fail(
        "--model {} is a run's folder, which holds only an adapter; for a whole model, resume that "
        "run with --merge",
        options.model);
  }
  auto pretrained = std::make_unique<PretrainedModel>(options.model);
  ModelSource source{pretrained->config(), nullptr, pretrained.get(),
                     read_model_extras(options.model)};
  source.weights = std::move(pretrained);
  return source;
}

std::string ModelSource::original_config() const {
  return pretrained != nullptr ? pretrained->config_json() : "{}";
}

std::string ModelSource::identity(const std::function<void()>& on_progress) const {
  if (pretrained == nullptr) return "random weights";
  return "weights with checksum " + pretrained->checksum(on_progress).text();
}

bool ModelSource::needs_tokenizer() const {
  // Byte-level models have some special tokens too.
  constexpr int64_t kLargestByteVocabulary = 1024;
  const bool has_end_token =
      !member(parse_json_object(original_config(), ""), "eos_token_id").is_null();
  return TokenizerFiles::any_in(extras) || (has_end_token && config.vocab > kLargestByteVocabulary);
}

}  // namespace trainer
