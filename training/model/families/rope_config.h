// config.json's RoPE options, which transformers 4 and 5 spell differently.
#pragma once

#include <map>
#include <string>

#include "formats/json.h"
#include "model/config.h"

namespace trainer {

// Sets `rope`.
void read_rope(const Section& file, ModelConfig& config);
// Sets `sliding_rope` too, for a family whose sliding layers have their own.
void read_rope_by_layer_type(const Section& file, ModelConfig& config);

// In both spellings.
void write_rope(const ModelConfig& config, Json& file);

std::map<std::string, std::string> rope_values(const ModelConfig& config);

}  // namespace trainer
