#pragma once

#include <string>

#include "common/files.h"
#include "device/device.h"
#include "model/layout.h"
#include "model/unit_store.h"

namespace trainer {

// The folder that --output names. The trained model goes to its subfolder `model`.
class OutputFolder {
 public:
  // Refuses a folder that holds a run, unless told to overwrite it. Changes nothing.
  OutputFolder(Path folder, bool overwrite);

  // Call before training, so that a folder that cannot be written costs no run.
  void create() const { make_writable_folder(folder_); }

  [[nodiscard]] Path model_path() const { return folder_ / "model"; }

  // Streams the weights to a Hugging Face folder, which appears whole or not at all.
  void export_model(const std::string& config_json, const ModelLayout& layout, DType dtype,
                    UnitStore& store, Stream& stream) const;

 private:
  Path folder_;
  bool overwrite_;
};

}  // namespace trainer
