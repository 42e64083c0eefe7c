#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "checkpoint/pretrained.h"
#include "checkpoint/tokenizer_files.h"
#include "cli/options.h"

namespace trainer {

// What --model names.
struct ModelSource {
  ModelConfig config;
  std::unique_ptr<InitialWeights> weights;
  const PretrainedModel* pretrained = nullptr;  // the same, if they are a folder's
  ModelExtras extras{};
  TokenizerFiles tokenizer{};  // read only for a token file of documents

  static ModelSource open(const Options& options);

  // A folder's own, or else an empty object.
  [[nodiscard]] std::string original_config() const;
  // What tells these starting weights from others. It reads them through.
  [[nodiscard]] std::string identity(const std::function<void()>& on_progress) const;
  // Whether its ids are a tokenizer's, and not bytes.
  [[nodiscard]] bool needs_tokenizer() const;
};

}  // namespace trainer
