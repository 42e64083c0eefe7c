// config.json's options for attention in a sliding window.
#pragma once

#include <functional>

#include "formats/json.h"
#include "model/config.h"

namespace trainer {

// For a file whose options turn windows on. Sets `window`, which stays 0 if sliding_window is null.
void read_window(const Section& file, ModelConfig& config);

// Sets `sliding_layers` from layer_types, or where there is none, from slides(layer). Refuses a
// layer that slides if the model has no window.
void read_sliding_layers(const Section& file, ModelConfig& config,
                         const std::function<bool(int64_t)>& slides);

}  // namespace trainer
