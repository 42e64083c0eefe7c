#include "data/token_file.h"

#include <array>

#include "common/error.h"

namespace trainer {
namespace {

// The header is 256 int32: magic, version, token count, and zeros.
constexpr size_t kLlmcHeaderBytes = 1024;

struct Format {
  uint64_t magic;
  uint64_t version;
  size_t token_bytes;
};

constexpr std::array<Format, 2> kFormats{{{20240520, 1, 2}, {20240801, 7, 4}}};

uint64_t header_word(std::string_view bytes, size_t index) {
  return little_endian(bytes.substr(4 * index, 4));
}

void check_header(const Path& path, std::string_view bytes, const Format& format) {
  if (bytes.size() < kLlmcHeaderBytes) {
    fail("{} is truncated: it has {} bytes, and a token file's header alone has {}", path.string(),
         bytes.size(), kLlmcHeaderBytes);
  }
  if (header_word(bytes, 1) != format.version) {
    fail("{} has version {}, but a token file with magic {} must have version {}", path.string(),
         header_word(bytes, 1), format.magic, format.version);
  }
  const uint64_t count = header_word(bytes, 2);
  const uint64_t expected_bytes = kLlmcHeaderBytes + count * format.token_bytes;
  if (bytes.size() != expected_bytes) {
    fail("{} is {}: its header counts {} tokens, which take {} bytes, but it has {}", path.string(),
         bytes.size() < expected_bytes ? "truncated" : "too long", count, expected_bytes,
         bytes.size());
  }
}

}  // namespace

TokenFile::TokenFile(const Path& path, std::string_view bytes) : tokens_(bytes) {
  for (const Format& format : kFormats) {
    if (header_word(tokens_, 0) != format.magic) continue;
    check_header(path, tokens_, format);
    tokens_.remove_prefix(kLlmcHeaderBytes);
    token_bytes_ = format.token_bytes;
    return;
  }
  // Training on the bytes of a token file in some other format would look like success.
  if (tokens_.substr(0, kLlmcHeaderBytes).find('\0') != std::string_view::npos) {
    fail("{} is neither text (it holds NUL bytes) nor an llm.c token file (its magic is {})",
         path.string(), header_word(tokens_, 0));
  }
}

void TokenFile::read(int64_t first, std::span<int64_t> out) const {
  size_t offset = first * token_bytes_;
  for (int64_t& token : out) {
    token = static_cast<int64_t>(little_endian(tokens_.substr(offset, token_bytes_)));
    offset += token_bytes_;
  }
}

}  // namespace trainer
