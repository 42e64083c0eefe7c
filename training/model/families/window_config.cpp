#include "model/families/window_config.h"

namespace trainer {

void read_window(const Section& file, ModelConfig& config) {
  if (file.has("sliding_window")) config.window = file.integer("sliding_window", 1, kMostPositions);
}

void read_sliding_layers(const Section& file, ModelConfig& config,
                         const std::function<bool(int64_t)>& slides) {
  constexpr const char* kKey = "layer_types";
  const Json& types = file.list(kKey);
  for (const Json& type : types) {
    if (type == "full_attention" || (type == "sliding_attention" && config.window > 0)) continue;
    file.refuse(formatted("{} holds {}, {}", kKey, type.dump(),
                          type == "sliding_attention" ? "but the model has no sliding window"
                                                      : "which is not supported"));
  }
  if (config.window == 0) return;
  if (file.has(kKey) && std::ssize(types) != config.layers)
    file.reject(kKey, formatted("a list of {}, one for each layer", config.layers));
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    if (file.has(kKey) ? types[layer] == "sliding_attention" : slides(layer))
      config.sliding_layers.insert(layer);
  }
}

}  // namespace trainer
