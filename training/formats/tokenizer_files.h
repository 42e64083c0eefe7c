// What the trainer needs to know of a model's tokenizer, which it never runs.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "formats/json.h"
#include "formats/model_extras.h"

namespace trainer {

class TokenizerFiles {
 public:
  TokenizerFiles() = default;
  // `folder` is for messages.
  TokenizerFiles(const ModelExtras& extras, const Path& folder);

  [[nodiscard]] static bool any_in(const ModelExtras& extras);

  // A checksum of the vocabulary, which does not change if the files are saved again.
  [[nodiscard]] std::string identity() const;
  // Whether it may be the tokenizer that a token file's header describes. 0 stands for unknown.
  [[nodiscard]] bool matches(uint32_t file_checksum, uint32_t vocabulary_checksum) const;
  [[nodiscard]] bool is_special(int64_t token) const { return special_.contains(token); }

 private:
  std::set<uint32_t> file_checksums_;
  std::optional<uint32_t> vocabulary_checksum_;
  std::set<int64_t> special_;
};

// Adds these stop tokens to the generation config, unless it has them. `model` is config.json.
void add_stop_tokens(ModelExtras& extras, const std::set<int64_t>& tokens, const Json& model,
                     const Path& folder);

}  // namespace trainer
