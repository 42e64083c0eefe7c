#include "data/document_file.h"

#include <algorithm>

#include "common/error.h"

namespace trainer {
namespace {

constexpr std::string_view kMagic = "SFTOKENS";
constexpr uint64_t kVersion = 1;
constexpr size_t kHeaderBytes = 64;
constexpr size_t kTokenBytes = 4;
constexpr size_t kStartBytes = 8;
constexpr uint64_t kLeastDocumentTokens = 2;
// Beyond any disk, and low enough that no size overflows.
constexpr uint64_t kMostCounted = uint64_t{1} << 56U;

}  // namespace

bool DocumentFile::is_one(std::string_view bytes) { return bytes.starts_with(kMagic); }

DocumentFile::DocumentFile(const Path& path, std::string_view bytes) : path_(path) {
  if (bytes.size() < kHeaderBytes) {
    fail("{} is truncated: it has {} bytes, and a token file's header alone has {}", path.string(),
         bytes.size(), kHeaderBytes);
  }
  const auto field = [&](size_t offset, size_t size) {
    return little_endian(bytes.substr(offset, size));
  };
  if (field(8, 4) != kVersion) {
    fail("{} has version {}, but this release reads token files of version {}", path.string(),
         field(8, 4), kVersion);
  }
  const uint64_t training = field(16, 8);
  const uint64_t validation = field(24, 8);
  const uint64_t tokens = field(32, 8);
  if (std::max({training, validation, tokens}) > kMostCounted) {
    fail("{} is damaged: its header counts more documents or tokens than a file can hold",
         path.string());
  }
  const uint64_t documents = training + validation;
  const uint64_t expected = kHeaderBytes + tokens * kTokenBytes + (documents + 1) * kStartBytes;
  if (bytes.size() != expected) {
    fail(
        "{} is {}: its header counts {} tokens in {} documents, which take {} bytes, but it has {}",
        path.string(), bytes.size() < expected ? "truncated" : "too long", tokens, documents,
        expected, bytes.size());
  }
  largest_token_ = static_cast<int64_t>(field(12, 4));
  tokenizer_checksum_ = static_cast<uint32_t>(field(40, 4));
  vocabulary_checksum_ = static_cast<uint32_t>(field(44, 4));
  if (const Checksum contents(field(48, 4)); contents.value() != 0) {
    file_checksum_ =
        Checksum().add(bytes.substr(0, kHeaderBytes)).add(contents, bytes.size() - kHeaderBytes);
  }
  training_ = static_cast<int64_t>(training);
  validation_ = static_cast<int64_t>(validation);
  tokens_ = bytes.substr(kHeaderBytes, tokens * kTokenBytes);
  starts_ = bytes.substr(kHeaderBytes + tokens_.size());
  if (start(0) != 0 || start(training_ + validation_) != tokens) {
    fail("{} is damaged: its documents' starts do not run from 0 to its {} tokens", path.string(),
         tokens);
  }
}

uint64_t DocumentFile::start(int64_t index) const {
  return little_endian(starts_.substr(index * kStartBytes, kStartBytes));
}

Extent DocumentFile::document(int64_t index) const {
  const uint64_t first = start(index);
  const uint64_t end = start(index + 1);
  if (first > end || end > tokens_.size() / kTokenBytes) {
    fail("{} is damaged: its starts are out of order at document {}", path_.string(), index);
  }
  if (end - first < kLeastDocumentTokens) {
    fail("{} is damaged: document {} has fewer than {} tokens", path_.string(), index,
         kLeastDocumentTokens);
  }
  return {static_cast<int64_t>(first), static_cast<int64_t>(end - first)};
}

DocumentFile::Token DocumentFile::token(int64_t index) const {
  const uint64_t word = little_endian(tokens_.substr(index * kTokenBytes, kTokenBytes));
  return {static_cast<int64_t>(word & kIdMask), word > kIdMask};
}

}  // namespace trainer
