// stepfuse-prepare's token file, which docs/token-files.md specifies.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "common/checksum.h"
#include "common/files.h"

namespace trainer {

// A run of the file's tokens, or of its documents.
struct Extent {
  int64_t first = 0;
  int64_t count = 0;
};

class DocumentFile {
 public:
  struct Token {
    int64_t id;
    bool trained;  // as a target
  };

  static constexpr uint32_t kIdMask = UINT32_MAX >> 1U;

  // Whether a file claims to be of this format.
  static bool is_one(std::string_view bytes);

  // Views the bytes, and checks the header and the size. Each document is checked when it is asked
  // for. The path is for messages.
  DocumentFile(const Path& path, std::string_view bytes);

  [[nodiscard]] std::string_view stored() const { return tokens_; }
  [[nodiscard]] int64_t largest_token() const { return largest_token_; }
  // Of the tokenizer that made the file. Each is 0 if it is not known.
  [[nodiscard]] uint32_t tokenizer_checksum() const { return tokenizer_checksum_; }
  [[nodiscard]] uint32_t vocabulary_checksum() const { return vocabulary_checksum_; }
  // The expected checksum of the whole file, if the header has one.
  [[nodiscard]] std::optional<Checksum> file_checksum() const { return file_checksum_; }
  [[nodiscard]] Extent training_documents() const { return {0, training_}; }
  [[nodiscard]] Extent validation_documents() const { return {training_, validation_}; }
  [[nodiscard]] Extent all_documents() const { return {0, training_ + validation_}; }

  [[nodiscard]] Extent document(int64_t index) const;
  [[nodiscard]] Token token(int64_t index) const;

 private:
  [[nodiscard]] uint64_t start(int64_t index) const;

  Path path_;
  std::string_view tokens_;
  std::string_view starts_;
  int64_t largest_token_ = 0;
  uint32_t tokenizer_checksum_ = 0;
  uint32_t vocabulary_checksum_ = 0;
  std::optional<Checksum> file_checksum_;
  int64_t training_ = 0;
  int64_t validation_ = 0;
};

}  // namespace trainer
