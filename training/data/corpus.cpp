#include "data/corpus.h"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "common/error.h"

namespace trainer {
namespace {

constexpr int64_t kSampledEndings = 4096;
// A chat opens with a prompt and ends with a reply, so its two ends are enough to recognise it.
constexpr int64_t kTokensReadAtEachEnd = 4096;

template <class Word>
int64_t largest_word(std::string_view bytes, Word mask) {
  Word largest = 0;
  for (size_t offset = 0; offset + sizeof(Word) <= bytes.size(); offset += sizeof(Word)) {
    Word word = 0;
    std::memcpy(&word, &bytes[offset], sizeof word);
    largest = std::max<Word>(largest, word & mask);
  }
  return largest;
}

[[noreturn]] void refuse_zeros(const Path& path) {
  fail("{} is damaged: zeros have taken the place of its tokens; make or copy it again",
       path.string());
}

struct TokenScan {
  int64_t largest = 0;
  bool has_blank_block = false;
};

// `tokens` is a part of the file's bytes.
template <class Word>
TokenScan scan_tokens(DataFile& file, std::string_view tokens, Word mask,
                      const std::function<void()>& on_progress) {
  const size_t begin = tokens.data() - file.bytes().data();
  TokenScan scan;
  std::mutex mutex;
  const auto visit = [&](size_t offset, std::string_view block) {
    const auto within = [&](size_t place) {
      return std::clamp(place, offset, offset + block.size()) - offset;
    };
    const size_t first = within(begin);
    const std::string_view own = block.substr(first, within(begin + tokens.size()) - first);
    const int64_t largest = largest_word(own, mask);
    const std::lock_guard lock(mutex);
    scan.largest = std::max(scan.largest, largest);
    scan.has_blank_block |= largest == 0 && own.size() == block.size();
  };
  file.scan(visit, on_progress);
  return scan;
}

}  // namespace

Corpus::Corpus(const Path& path, const std::function<void()>& on_progress) : file_(path) {
  if (DocumentFile::is_one(file_.bytes())) {
    documents_.emplace(path, file_.bytes());
    scan_documents(on_progress);
    return;
  }
  const TokenFile& tokens = tokens_.emplace(path, file_.bytes());
  TokenScan scan;
  const auto scan_as = [&](auto mask) {
    scan = scan_tokens(file_, tokens.stored(), mask, on_progress);
  };
  if (tokens.token_bytes() == 1) scan_as(uint8_t{UINT8_MAX});
  if (tokens.token_bytes() == 2) scan_as(uint16_t{UINT16_MAX});
  if (tokens.token_bytes() == 4) scan_as(uint32_t{UINT32_MAX});
  largest_token_ = scan.largest;
  if (scan.has_blank_block || (scan.largest == 0 && tokens.size() > 0)) refuse_zeros(path);
}

void Corpus::scan_documents(const std::function<void()>& on_progress) {
  const TokenScan scan =
      scan_tokens(file_, documents_->stored(), DocumentFile::kIdMask, on_progress);
  largest_token_ = std::max(scan.largest, documents_->largest_token());
  const std::string name = file_.path();
  const bool read_whole = file_.scan_stride() == 1;
  const std::optional<Checksum> expected = documents_->file_checksum();
  if (expected && read_whole && expected->value() != file_.checksum().value()) {
    fail("{} is damaged: its contents do not match its checksum; prepare or copy it again", name);
  }
  if (expected ? scan.has_blank_block : read_whole && has_blank_document()) refuse_zeros(name);
  if (read_whole && scan.largest == 0 && largest_token_ > 0) refuse_zeros(name);
}

bool Corpus::has_blank_document() const {
  constexpr size_t kTokenBytes = 4;
  for (int64_t index = 0; index < documents_->all_documents().count; ++index) {
    const Extent document = documents_->document(index);
    const std::string_view stored =
        documents_->stored().substr(document.first * kTokenBytes, document.count * kTokenBytes);
    if (stored.find_first_not_of('\0') == std::string_view::npos) return true;
  }
  return false;
}

std::string Corpus::identity() const {
  return formatted("{} bytes with checksum {}", file_.bytes().size(), file_.checksum().text());
}

bool Corpus::is_chat(const Extent& document) const {
  const auto trained = [&](int64_t place) {
    return documents_->token(document.first + place).trained;
  };
  const bool last = trained(document.count - 1);
  for (int64_t place = 1; place < std::min(document.count, kTokensReadAtEachEnd); ++place) {
    if (trained(place) != last || trained(document.count - place) != last) return true;
  }
  return false;
}

DocumentSurvey Corpus::survey(const Extent& members) const {
  const auto stride = static_cast<int64_t>(file_.scan_stride());
  const int64_t ending_stride = std::max(stride, members.count / kSampledEndings);
  DocumentSurvey survey;
  file_.read([&] {
    for (int64_t index = 0; index < members.count; ++index) {
      const Extent document = documents_->document(members.first + index);
      const int64_t inputs = document.count - 1;
      const bool sampled = index % stride == 0 || inputs > survey.longest;
      if (sampled && inputs > survey.longest_chat && is_chat(document))
        survey.longest_chat = inputs;
      survey.longest = std::max(survey.longest, inputs);
      survey.inputs += inputs;
      if (index % ending_stride != 0) continue;
      const DocumentFile::Token last = documents_->token(document.first + inputs);
      if (last.trained) ++(is_chat(document) ? survey.chat_endings : survey.text_endings)[last.id];
    }
  });
  return survey;
}

bool Corpus::has_nothing_to_train() const {
  if (!documents_ || file_.scan_stride() > 1) return false;
  for (int64_t index = 0; index < documents_->training_documents().count; ++index) {
    const Extent document = documents_->document(index);
    for (int64_t place = 1; place < document.count; ++place) {
      if (documents_->token(document.first + place).trained) return false;
    }
  }
  return true;
}

}  // namespace trainer
