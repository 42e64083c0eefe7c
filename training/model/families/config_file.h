// config.json, as versions 4 and 5 of transformers write it.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "common/tensor.h"
#include "model/config.h"

namespace trainer {

inline constexpr const char* kConfigFileName = "config.json";

// Refuses, by name, any option that would change the model's maths and is not implemented.
// `origin` names the text in messages.
ModelConfig parse_config(std::string_view text, const std::string& origin);

// A file that both versions read. Keys of `original` that mean nothing to the trainer are kept.
std::string config_text(const ModelConfig& config, DType dtype, std::string_view original);

// By name, every value on which the model's maths depends.
std::map<std::string, std::string> config_values(const ModelConfig& config);

}  // namespace trainer
