#include "formats/tokenizer_files.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>

#include "common/checksum.h"

namespace trainer {
namespace {

constexpr std::array kVocabularyFiles{"tokenizer.json", "vocab.json", "tokenizer.model"};
constexpr const char* kGenerationConfig = "generation_config.json";
constexpr const char* kStopKey = "eos_token_id";

// Null if there is no such file.
Json parse_extra(const ModelExtras& extras, const char* name, const Path& folder,
                 size_t max_bytes) {
  const auto found = extras.find(name);
  return found == extras.end() ? Json()
                               : parse_json_object(found->second, folder / name, max_bytes);
}

// As docs/token-files.md defines it.
uint32_t checksum_of_vocabulary(const Json& tokenizer) {
  std::map<uint32_t, std::string> tokens;
  const Json& vocab = member(member(tokenizer, "model"), "vocab");
  if (vocab.is_array()) {
    for (const Json& scored : vocab) tokens.emplace(tokens.size(), scored.at(0));
  } else {
    for (const auto& entry : vocab.items()) tokens[entry.value().get<uint32_t>()] = entry.key();
  }
  for (const Json& added : member(tokenizer, "added_tokens")) {
    tokens[added.at("id").get<uint32_t>()] = added.at("content");
  }

  Checksum checksum;
  for (const auto& [id, text] : tokens) {
    checksum.add(little_endian_bytes(id, 4)).add(little_endian_bytes(text.size(), 4)).add(text);
  }
  return checksum.value();
}

}  // namespace

TokenizerFiles::TokenizerFiles(const ModelExtras& extras, const Path& folder) {
  for (const char* name : kVocabularyFiles) {
    if (extras.contains(name)) file_checksums_.insert(Checksum().add(extras.at(name)).value());
  }
  const Json tokenizer = parse_extra(extras, "tokenizer.json", folder, kMaxExtrasBytes / 2);
  const Json config = parse_extra(extras, "tokenizer_config.json", folder, kMaxTensorListBytes);
  try {
    if (!tokenizer.is_null()) vocabulary_checksum_ = checksum_of_vocabulary(tokenizer);
    for (const Json& added : member(tokenizer, "added_tokens")) {
      if (member(added, "special") == true) special_.insert(added.at("id").get<int64_t>());
    }
  } catch (const Json::exception& error) {
    fail("{} is not a tokenizer: {}", (folder / "tokenizer.json").string(), error.what());
  }
  for (const auto& added : member(config, "added_tokens_decoder").items()) {
    if (member(added.value(), "special") != true) continue;
    special_.insert(std::strtoll(added.key().c_str(), nullptr, 10));
  }
}

bool TokenizerFiles::any_in(const ModelExtras& extras) {
  return std::any_of(kVocabularyFiles.begin(), kVocabularyFiles.end(),
                     [&](const char* name) { return extras.contains(name); });
}

std::string TokenizerFiles::identity() const {
  if (file_checksums_.empty()) return "none";
  return "one with checksum " +
         Checksum(vocabulary_checksum_.value_or(*file_checksums_.begin())).text();
}

bool TokenizerFiles::matches(uint32_t file_checksum, uint32_t vocabulary_checksum) const {
  if (vocabulary_checksum != 0 && vocabulary_checksum_) {
    return vocabulary_checksum == vocabulary_checksum_;
  }
  return file_checksum == 0 || file_checksums_.empty() || file_checksums_.contains(file_checksum);
}

void add_stop_tokens(ModelExtras& extras, const std::set<int64_t>& tokens, const Json& model,
                     const Path& folder) {
  if (tokens.empty()) return;
  Json generation = parse_extra(extras, kGenerationConfig, folder, kMaxConfigBytes);
  // With no generation config, transformers takes these from the model's.
  if (generation.is_null()) {
    for (const char* key : {"bos_token_id", "pad_token_id"}) {
      if (!member(model, key).is_null()) generation[key] = model[key];
    }
  }
  // A generation config that names no stop does not fall back on the model's.
  const bool lacks_stops =
      extras.contains(kGenerationConfig) && member(generation, kStopKey).is_null();
  if (member(generation, kStopKey).is_null()) generation[kStopKey] = member(model, kStopKey);
  Json stops = Json::array();
  // Iterating over a number gives that number.
  for (const Json& stop : member(generation, kStopKey)) stops.push_back(stop);
  const size_t known = stops.size();
  for (const int64_t token : tokens) {
    if (std::find(stops.begin(), stops.end(), token) == stops.end()) stops.push_back(token);
  }
  if (stops.size() == known && !lacks_stops) return;
  generation[kStopKey] = stops;
  // Or transformers would rebuild it from the model's config.
  generation.erase("_from_model_config");
  extras[kGenerationConfig] = generation.dump(2) + "\n";
}

}  // namespace trainer
