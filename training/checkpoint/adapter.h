// A folder of LoRA adapters, as PEFT reads it.
#pragma once

#include <string>

#include "checkpoint/export_folder.h"
#include "formats/safetensors.h"
#include "model/lora_spec.h"

namespace trainer {

inline constexpr const char* kAdapterConfigFileName = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFileName = "adapter_model.safetensors";

// `base` is the frozen model's folder or hub name, or empty if it has none.
std::string adapter_config_text(const LoraSpec& lora, const std::string& base);

// PEFT names an adapter by its place in the wrapped model.
Export with_peft_names(Export adapters);

// The weights of a folder that the trainer wrote.
class StoredAdapter {
 public:
  explicit StoredAdapter(const Path& folder);

  [[nodiscard]] const StoredTensor& tensor(const Parameter& parameter) const;
  // Differs for any other adapter.
  [[nodiscard]] const std::string& identity() const { return identity_; }

 private:
  SafetensorsFile file_;
  std::string identity_;
};

}  // namespace trainer
