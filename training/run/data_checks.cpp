#include "run/data_checks.h"

#include <algorithm>

namespace trainer {
namespace {

void check_tokenizer(const Corpus& corpus, const ModelSource& model, const std::string& name) {
  const std::string path = corpus.file().path();
  if (const TokenFile* tokens = corpus.tokens(); tokens != nullptr) {
    // Training on the bytes of a JSONL file would look like success, and ruin the model.
    if (!tokens->is_text() || !model.needs_tokenizer()) return;
    fail("{} is text, but {} needs its tokenizer; make a token file of it with stepfuse-prepare",
         path, name);
  }
  const DocumentFile& documents = *corpus.documents();
  if (documents.tokenizer_checksum() != 0 && model.needs_tokenizer() &&
      !TokenizerFiles::any_in(model.extras)) {
    fail(
        "{} has no tokenizer files, so nothing shows that {} was prepared for it; download them "
        "too",
        name, path);
  }
  if (model.tokenizer.matches(documents.tokenizer_checksum(), documents.vocabulary_checksum())) {
    return;
  }
  fail("{} was prepared with another tokenizer than {} has; run stepfuse-prepare --model {} again",
       path, name, name);
}

// A preset is named like a published model, so a user who gives it chats expects that model's
// weights.
void check_chats_have_a_pretrained_model(const DataPart& part, const Options& options) {
  if (!options.model_is_preset || options.model == "tiny" || !options.saves() || options.dry_run) {
    return;
  }
  const std::string extension = Path(options.data).extension();
  const bool raw = extension == ".jsonl" || extension == ".json" || extension == ".ndjson";
  const bool prepared =
      part.survey.longest_chat > 0 && part.corpus->documents()->tokenizer_checksum() != 0;
  if (!raw && !prepared) return;
  fail(
      "{} is data for fine-tuning, but --model {} is a preset with random weights. To fine-tune, "
      "download the model and give its folder. To start from random weights, write them to a "
      "folder with "
      "--steps 0",
      options.data, options.model);
}

}  // namespace

void check_data_suits_model(const JobData& data, const ModelSource& model, const Options& options) {
  for (const DataPart* part : data.parts()) {
    const Corpus& corpus = *part->corpus;
    check_tokenizer(corpus, model, options.model);
    if (corpus.largest_token() >= model.config.vocab) {
      refuse_token(corpus.file().path(), corpus.largest_token(), model.config.vocab);
    }
  }
  if (data.parts().size() == 2) {
    const DocumentFile* const first = data.training_part.corpus->documents();
    const DocumentFile* const second = data.validation_part.corpus->documents();
    if (first != nullptr && second != nullptr && first->vocabulary_checksum() != 0 &&
        second->vocabulary_checksum() != 0 &&
        first->vocabulary_checksum() != second->vocabulary_checksum()) {
      fail("{} and {} were prepared with different tokenizers", options.data,
           options.validation_data);
    }
  }

  const DataPart& training = data.training_part;
  if (training.survey.inputs > 0 && training.corpus->has_nothing_to_train()) {
    fail("{} has nothing to train on: no token of its training documents is marked as trained",
         options.data);
  }
  check_chats_have_a_pretrained_model(training, options);
}

void check_chats_fit(const JobData& data, int64_t seq_len) {
  const DataPart& part = std::max(data.training_part, data.validation_part, [](auto& a, auto& b) {
    return a.survey.longest_chat < b.survey.longest_chat;
  });
  const int64_t longest = part.survey.longest_chat;
  if (longest <= seq_len) return;
  fail(
      "{} has a chat of {} tokens, and --seq-len {} would cut its replies off from their prompts. "
      "Pass --seq-len {} or more, or prepare the file with --max-length {}",
      part.corpus->file().path().string(), longest + 1, seq_len, longest, seq_len + 1);
}

}  // namespace trainer
