#include "formats/safetensors.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <set>
#include <tuple>

#include "common/error.h"
#include "formats/json.h"

namespace trainer {
namespace {

constexpr size_t kLengthBytes = 8;
constexpr const char* kMetadataKey = "__metadata__";
constexpr const char* kIndexFileName = "model.safetensors.index.json";

const std::map<DType, const char*> kDTypeNames{
    {kF32, "F32"}, {kBF16, "BF16"}, {kF16, "F16"}, {kI8, "I8"}};

DType read_dtype(const Json& entry, const std::vector<DType>& dtypes, const std::string& origin) {
  std::string names;
  for (const DType dtype : dtypes) {
    if (member(entry, "dtype") == kDTypeNames.at(dtype)) return dtype;
    if (!names.empty()) names += dtype == dtypes.back() ? " and " : ", ";
    names += kDTypeNames.at(dtype);
  }
  fail("{} has dtype {}; only {} are supported", origin, member(entry, "dtype").dump(), names);
}

Shape read_sizes(const Json& entry, const char* key, const std::string& origin) {
  const Json& list = member(entry, key);
  const auto is_size = [](const Json& value) {
    return value.is_number_unsigned() &&
           value.get<uint64_t>() <= uint64_t{std::numeric_limits<int64_t>::max()};
  };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_size)) {
    fail("{} has {} {}, which is not a list of sizes", origin, key, list.dump());
  }
  return list.get<Shape>();
}

// Nothing if the count overflows.
std::optional<int64_t> checked_byte_count(DType dtype, const Shape& shape) {
  int64_t bytes = stepfuse_dtype_size(dtype);
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) return std::nullopt;
  }
  return bytes;
}

StoredTensor read_entry(const Json& entry, std::string_view data, const std::vector<DType>& dtypes,
                        const std::string& origin) {
  const DType dtype = read_dtype(entry, dtypes, origin);
  const Shape shape = read_sizes(entry, "shape", origin);
  const Shape range = read_sizes(entry, "data_offsets", origin);
  if (range.size() != 2 || checked_byte_count(dtype, shape) != range[1] - range[0]) {
    fail("{} has data_offsets {}, which do not match its shape {} and dtype", origin,
         shape_text(range), shape_text(shape));
  }
  if (static_cast<size_t>(range[1]) > data.size()) {
    fail("{} ends at byte {} of the data, but there are only {}: the file is truncated", origin,
         range[1], data.size());
  }
  return {dtype, shape, data.substr(range[0], range[1] - range[0])};
}

// The format allows no overlap, gap or trailing byte. Any of them means that data has moved, and
// would be read as the wrong weights.
void check_tensors_tile(const std::map<std::string, StoredTensor>& tensors, std::string_view data,
                        const Path& path) {
  std::vector<std::tuple<size_t, size_t, std::string_view>> ranges;
  ranges.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) {
    ranges.emplace_back(tensor.bytes.data() - data.data(), tensor.bytes.size(), name);
  }
  std::sort(ranges.begin(), ranges.end());
  size_t end = 0;
  for (const auto& [begin, size, name] : ranges) {
    if (begin != end) {
      fail("{} is damaged: tensor {} starts at byte {} of the data, but those before it end at {}",
           path.string(), name, begin, end);
    }
    end += size;
  }
  if (end != data.size()) {
    fail("{} is too long: its tensors end at byte {} of the data, but there are {}", path.string(),
         end, data.size());
  }
}

}  // namespace

SafetensorsFile::SafetensorsFile(const Path& path, const std::vector<DType>& dtypes) : file_(path) {
  const std::string_view bytes = file_.bytes();
  if (bytes.starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the weights; run 'git lfs pull'", path.string());
  }
  const uint64_t header_bytes = little_endian(bytes.substr(0, kLengthBytes));
  if (bytes.size() < kLengthBytes || header_bytes > bytes.size() - kLengthBytes) {
    fail(
        "{} is truncated, or is not a safetensors file: it has {} bytes, and claims a header of {}",
        path.string(), bytes.size(), header_bytes);
  }

  const Json header = parse_json_object(bytes.substr(kLengthBytes, header_bytes),
                                        "the header of " + path.string(), kMaxTensorListBytes);
  const std::string_view data = bytes.substr(kLengthBytes + header_bytes);
  for (const auto& entry : header.items()) {
    if (entry.key() == kMetadataKey) continue;
    tensors_[entry.key()] = read_entry(entry.value(), data, dtypes,
                                       formatted("{}: tensor {}", path.string(), entry.key()));
  }
  check_tensors_tile(tensors_, data, path);
  for (const auto& entry : member(header, kMetadataKey).items()) {
    if (entry.value().is_string()) metadata_[entry.key()] = entry.value();
  }
}

std::vector<Path> weight_files_in(const Path& folder) {
  if (exists(folder / kWeightsFileName)) return {folder / kWeightsFileName};
  const Path index_path = folder / kIndexFileName;
  if (!exists(index_path)) {
    fail("{} holds neither {} nor {}", folder.string(), kWeightsFileName, kIndexFileName);
  }

  const Json index =
      parse_json_object(MappedFile(index_path).bytes(), index_path.string(), kMaxTensorListBytes);
  const Json& weight_map = member(index, "weight_map");
  if (!weight_map.is_object()) fail("{} has no weight_map", index_path.string());
  std::set<Path> files;
  for (const Json& file : weight_map) {
    if (!file.is_string() || Path(file.get<std::string>()).has_parent_path()) {
      fail("{}: weight_map holds {}, which is not the name of a file in the folder",
           index_path.string(), file.dump());
    }
    files.insert(folder / file.get<std::string>());
  }
  return {files.begin(), files.end()};
}

std::string safetensors_header(const std::vector<TensorEntry>& tensors, const Metadata& metadata) {
  Json header{{kMetadataKey, metadata}};
  header[kMetadataKey]["format"] = "pt";
  size_t offset = 0;
  for (const TensorEntry& tensor : tensors) {
    const size_t end = offset + byte_count(tensor.dtype, tensor.shape);
    header[tensor.name] = {{"dtype", kDTypeNames.at(tensor.dtype)},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, end}}};
    offset = end;
  }

  std::string text = header.dump();
  text.append(-text.size() % kLengthBytes, ' ');  // aligns the data
  return little_endian_bytes(text.size(), kLengthBytes) + text;
}

}  // namespace trainer
