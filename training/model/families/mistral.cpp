// Mistral: Llama with a sliding window in every layer, or in those that layer_types names.
#include "model/families/family.h"
#include "model/families/window_config.h"

namespace trainer {
namespace {

void read_mistral_config(const Section& file, ModelConfig& config) {
  read_rope_and_swiglu(file, config);
  read_window(file, config);
  read_sliding_layers(file, config, [](int64_t /*layer*/) { return true; });
}

}  // namespace

const Family kMistral{"mistral", "MistralForCausalLM",
                      R"({"num_key_value_heads": 8, "sliding_window": 4096})", read_mistral_config,
                      llama_block};

}  // namespace trainer
