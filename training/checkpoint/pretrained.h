#pragma once

#include <functional>
#include <list>
#include <map>
#include <string>

#include "common/checksum.h"
#include "formats/safetensors.h"
#include "model/config.h"
#include "parameters/initial_weights.h"

namespace trainer {

// A Hugging Face folder. Opening it checks that its tensors are exactly those that its config
// describes, and reads none of their data onto the device.
class PretrainedModel final : public InitialWeights {
 public:
  explicit PretrainedModel(const Path& folder);

  [[nodiscard]] const ModelConfig& config() const { return config_; }
  [[nodiscard]] const std::string& config_json() const { return config_json_; }

  // That of most of its weights.
  [[nodiscard]] DType dtype() const;

  // Of all the weights, however they are spread over files. It reads them through.
  [[nodiscard]] Checksum checksum(const std::function<void()>& on_progress) const;

  void write(Executor& executor, const Unit& unit, const Range& range,
             const Tensor& flat) const override;

 private:
  void drop_tied_head(const Path& folder);
  void check_against_config(const Path& folder) const;

  ModelConfig config_;
  std::string config_json_;
  std::list<SafetensorsFile> files_;
  std::map<std::string, StoredTensor> tensors_;
};

}  // namespace trainer
