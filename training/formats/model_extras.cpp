#include "formats/model_extras.h"

#include <array>

#include "common/error.h"

namespace trainer {
namespace {

constexpr std::array kNames{
    "tokenizer.json",     "tokenizer_config.json",   "tokenizer.model",   "vocab.json",
    "merges.txt",         "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
    "chat_template.json", "generation_config.json"};

}  // namespace

std::vector<Path> model_extra_names(const Path& folder) {
  std::vector<Path> names(kNames.begin(), kNames.end());
  const Path templates = "additional_chat_templates";
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(folder / templates, absent)) {
    if (entry.path().extension() == ".jinja") names.push_back(templates / entry.path().filename());
  }
  // A link to nothing is a file that was meant to be there.
  std::erase_if(names, [&](const Path& name) { return !is_taken(folder / name); });
  return names;
}

ModelExtras read_model_extras(const Path& folder) {
  ModelExtras extras;
  size_t total = 0;
  for (const Path& name : model_extra_names(folder)) {
    const MappedFile file(folder / name);
    total += file.bytes().size();
    if (total > kMaxExtrasBytes) {
      fail("{} is too large: a tokenizer's files and the generation config may hold {} in all",
           (folder / name).string(), byte_size_text(kMaxExtrasBytes));
    }
    extras[name] = file.bytes();
  }
  return extras;
}

void write_model_extras(const ModelExtras& extras, const Path& folder) {
  for (const auto& [name, contents] : extras) {
    make_writable_folder((folder / name).parent_path());
    write_file(folder / name, contents);
  }
}

}  // namespace trainer
