// The files of a Hugging Face folder beside the model itself: the tokenizer, its chat templates
// and the generation config.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/files.h"

namespace trainer {

// Contents, by path within the folder. They are read at start-up, since by the time of the export
// the folder may be gone, or may be the one to replace.
using ModelExtras = std::map<Path, std::string>;

inline constexpr size_t kMaxExtrasBytes = size_t{128} << 20U;

// Those that the folder has.
std::vector<Path> model_extra_names(const Path& folder);
ModelExtras read_model_extras(const Path& folder);
void write_model_extras(const ModelExtras& extras, const Path& folder);

}  // namespace trainer
