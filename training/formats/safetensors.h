// The safetensors format: an 8-byte header length, a JSON header, then the tensors' bytes.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "common/files.h"
#include "common/tensor.h"

namespace trainer {

struct StoredTensor {
  DType dtype = kF32;
  Shape shape;
  std::string_view bytes;  // at any alignment
};

using Metadata = std::map<std::string, std::string>;

// Maps a file of tensors of the given dtypes, and checks that they fill it exactly.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const Path& path,
                           const std::vector<DType>& dtypes = {kF32, kBF16, kF16});

  [[nodiscard]] const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  [[nodiscard]] const Metadata& metadata() const { return metadata_; }

 private:
  MappedFile file_;
  std::map<std::string, StoredTensor> tensors_;
  Metadata metadata_;
};

// The files that hold a Hugging Face folder's weights: one, or those that its index names.
std::vector<Path> weight_files_in(const Path& folder);

inline constexpr const char* kWeightsFileName = "model.safetensors";

struct TensorEntry {
  std::string name;
  DType dtype = kF32;
  Shape shape;
};

// All that comes before the data of these tensors, which must then follow in this order.
std::string safetensors_header(const std::vector<TensorEntry>& tensors,
                               const Metadata& metadata = {});

}  // namespace trainer
