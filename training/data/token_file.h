#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "common/files.h"

namespace trainer {

// An llm.c token file, or a text file whose bytes are the tokens. The contents tell which.
class TokenFile {
 public:
  explicit TokenFile(const Path& path);

  [[nodiscard]] bool is_text() const { return token_bytes_ == 1; }
  [[nodiscard]] int64_t size() const { return static_cast<int64_t>(tokens_.size() / token_bytes_); }
  void read(int64_t first, std::span<int64_t> out) const;

 private:
  MappedFile file_;
  std::string_view tokens_;
  size_t token_bytes_ = 1;
};

}  // namespace trainer
