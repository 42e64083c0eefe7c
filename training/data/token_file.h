#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "common/files.h"

namespace trainer {

// An llm.c token file, or a text file whose bytes are the tokens. The contents tell which.
class TokenFile {
 public:
  // Views the bytes. The path is for messages.
  TokenFile(const Path& path, std::string_view bytes);

  [[nodiscard]] std::string_view stored() const { return tokens_; }
  [[nodiscard]] size_t token_bytes() const { return token_bytes_; }
  [[nodiscard]] bool is_text() const { return token_bytes_ == 1; }
  [[nodiscard]] int64_t size() const { return static_cast<int64_t>(tokens_.size() / token_bytes_); }
  void read(int64_t first, std::span<int64_t> out) const;

 private:
  std::string_view tokens_;
  size_t token_bytes_ = 1;
};

}  // namespace trainer
