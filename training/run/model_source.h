#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "checkpoint/pretrained.h"
#include "formats/tokenizer_files.h"
#include "run/options.h"

namespace trainer {

// What --model names.
struct ModelSource {
  ModelConfig config;
  std::unique_ptr<InitialWeights> weights;
  const PretrainedModel* pretrained = nullptr;  // `weights`, if they come from a folder
  ModelExtras extras{};
  TokenizerFiles tokenizer{};  // read only for a token file of documents

  static ModelSource open(const Options& options);

  // The folder's config.json, or an empty object for a preset.
  [[nodiscard]] std::string original_config() const;
  // A checksum of the starting weights, for messages and manifests. It reads them in full.
  [[nodiscard]] std::string identity(const std::function<void()>& on_progress) const;
  // Whether its ids are a tokenizer's, and not bytes.
  [[nodiscard]] bool needs_tokenizer() const;
};

}  // namespace trainer
