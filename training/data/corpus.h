#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "data/data_file.h"
#include "data/document_file.h"
#include "data/token_file.h"

namespace trainer {

// What a run of documents holds. A chat is a document that is trained only in part: its replies
// depend on its prompts, so it must not be cut.
struct DocumentSurvey {
  // These count input tokens: a document's last token is only a target.
  int64_t inputs = 0;
  int64_t longest = 0;
  int64_t longest_chat = 0;
  // How many documents of a sample end with each trained token.
  std::map<int64_t, int64_t> chat_endings;
  std::map<int64_t, int64_t> text_endings;
};

// A data file of any kind. Opening it scans it, so that damage is found before training.
class Corpus : Immovable {
 public:
  explicit Corpus(
      const Path& path, const std::function<void()>& on_progress = [] {});

  [[nodiscard]] const DataFile& file() const { return file_; }
  // It is one of these two.
  [[nodiscard]] const DocumentFile* documents() const {
    return documents_ ? &*documents_ : nullptr;
  }
  [[nodiscard]] const TokenFile* tokens() const { return tokens_ ? &*tokens_ : nullptr; }

  // The size and checksum, which do not depend on the file's path.
  [[nodiscard]] std::string identity() const;
  [[nodiscard]] int64_t largest_token() const { return largest_token_; }

  // For a file of documents.
  [[nodiscard]] DocumentSurvey survey(const Extent& members) const;
  // Whether the whole file was read, and its training documents have no trained token.
  [[nodiscard]] bool has_nothing_to_train() const;

 private:
  void scan_documents(const std::function<void()>& on_progress);
  [[nodiscard]] bool has_blank_document() const;
  [[nodiscard]] bool is_chat(const Extent& document) const;

  DataFile file_;
  std::optional<DocumentFile> documents_;
  std::optional<TokenFile> tokens_;
  int64_t largest_token_ = 0;
};

}  // namespace trainer
