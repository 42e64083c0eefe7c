#include "checkpoint/adapter.h"

#include <cmath>

#include "common/checksum.h"
#include "formats/json.h"

namespace trainer {
namespace {

std::string peft_name(const std::string& parameter) { return "base_model.model." + parameter; }

}  // namespace

std::string adapter_config_text(const LoraSpec& lora, const std::string& base) {
  // PEFT declares alpha as an int, and some readers insist on one.
  const bool whole = lora.alpha == std::floor(lora.alpha);
  const Json config{
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"base_model_name_or_path", base.empty() ? Json() : Json(base)},
      {"r", lora.rank},
      {"lora_alpha", whole ? Json(static_cast<int64_t>(lora.alpha)) : Json(lora.alpha)},
      {"target_modules", lora.targets},
      {"lora_dropout", 0.0},
      {"bias", "none"},
      {"inference_mode", true}};
  // A path need not be UTF-8.
  return config.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

Export with_peft_names(Export adapters) {
  for (TensorEntry& entry : adapters.weights) entry.name = peft_name(entry.name);
  return adapters;
}

StoredAdapter::StoredAdapter(const Path& folder) : file_(folder / kAdapterWeightsFileName, {kF32}) {
  // The header has the config's checksum, so this covers alpha and the base's path too.
  const MappedFile whole(folder / kAdapterWeightsFileName);
  identity_ = "the adapter with checksum " + Checksum().add_in_parallel(whole.bytes()).text();
}

const StoredTensor& StoredAdapter::tensor(const Parameter& parameter) const {
  const auto found = file_.tensors().find(peft_name(parameter.name));
  if (found == file_.tensors().end() || found->second.shape != parameter.shape) {
    fail("{} has no {} of shape {}", kAdapterWeightsFileName, parameter.name,
         shape_text(parameter.shape));
  }
  return found->second;
}

}  // namespace trainer
