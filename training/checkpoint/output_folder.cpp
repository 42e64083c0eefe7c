#include "checkpoint/output_folder.h"

#include <algorithm>
#include <utility>

#include "checkpoint/config_file.h"
#include "checkpoint/safetensors.h"
#include "common/error.h"

namespace trainer {
namespace {

namespace fs = std::filesystem;

void write_from_device(OutputFile& file, const Tensor& flat, Stream& stream) {
  constexpr size_t kChunkBytes = size_t{64} << 20U;
  std::string chunk;
  for (size_t done = 0; done < flat.bytes(); done += chunk.size()) {
    chunk.resize(std::min(kChunkBytes, flat.bytes() - done));
    stream.copy(chunk.data(), static_cast<const char*>(flat.data) + done, chunk.size());
    stream.synchronize();
    file.write(chunk);
  }
}

// The file lists the parameters in the layout's order, so each unit is written as it lies.
void write_weights(const Path& path, const ModelLayout& layout, DType dtype, UnitStore& store,
                   Stream& stream) {
  std::vector<NamedShape> tensors;
  for (const Unit& unit : layout.units()) {
    for (const Parameter& parameter : unit.parameters) {
      tensors.push_back({parameter.name, parameter.shape});
    }
  }
  OutputFile file(path);
  file.write(safetensors_header(tensors, dtype));
  for (size_t unit = 0; unit < layout.units().size(); ++unit) {
    write_from_device(file, store.acquire_weights(unit), stream);
    store.release_weights(unit);
  }
  file.sync();
}

// A folder cannot be renamed over another, so the old one steps aside and is deleted last.
void replace_folder(const Path& finished, const Path& destination) {
  const Path previous = destination.string() + ".previous";
  if (exists(destination)) {
    fs::remove_all(previous);
    fs::rename(destination, previous);
  }
  fs::rename(finished, destination);
  fs::remove_all(previous);
}

}  // namespace

OutputFolder::OutputFolder(Path folder, bool overwrite)
    : folder_(std::move(folder)), overwrite_(overwrite) {
  if (!overwrite && exists(model_path())) {
    fail("{} already holds a run; choose another --output, or pass --overwrite to replace {}",
         folder_.string(), model_path().string());
  }
}

void OutputFolder::export_model(const std::string& config_json, const ModelLayout& layout,
                                DType dtype, UnitStore& store, Stream& stream) const {
  const Path partial = model_path().string() + ".partial";
  fs::remove_all(partial);
  make_writable_folder(partial);
  try {
    OutputFile config(partial / kConfigFileName);
    config.write(config_json);
    config.sync();
    write_weights(partial / kWeightsFileName, layout, dtype, store, stream);
  } catch (const Error&) {
    std::error_code ignored;
    fs::remove_all(partial, ignored);
    throw;
  }
  if (!overwrite_ && exists(model_path())) {
    fail("another run has written {} meanwhile; this run's model is in {}", model_path().string(),
         partial.string());
  }
  replace_folder(partial, model_path());
}

}  // namespace trainer
