#include "checkpoint/pretrained.h"

#include <algorithm>
#include <bit>

#include "checkpoint/adapter.h"
#include "common/error.h"
#include "device/basic.h"
#include "model/families/config_file.h"
#include "model/spec.h"

namespace trainer {

static_assert(std::endian::native == std::endian::little, "weights are copied as they are stored");

PretrainedModel::PretrainedModel(const Path& folder) {
  if (exists(folder / kAdapterConfigFileName)) {
    fail("{} holds a PEFT adapter, which would be left out; merge it into the model first",
         folder.string());
  }
  const Path config_path = folder / kConfigFileName;
  const MappedFile config_file(config_path);
  config_ = parse_config(config_file.bytes(), config_path.string());
  config_json_ = config_file.bytes();

  for (const Path& path : weight_files_in(folder)) {
    for (const auto& tensor : files_.emplace_back(path).tensors()) {
      if (!tensors_.insert(tensor).second) {
        fail("{} holds {}, and so does another file", path.string(), tensor.first);
      }
    }
  }
  // Older Llama files store RoPE's frequencies, which transformers does not read either.
  std::erase_if(tensors_,
                [](const auto& tensor) { return tensor.first.ends_with(".rotary_emb.inv_freq"); });
  if (config_.tied_embeddings) drop_tied_head(folder);
  check_against_config(folder);
}

// A tied model may store its one table under either name, or under both.
void PretrainedModel::drop_tied_head(const Path& folder) {
  const auto head = tensors_.extract(kHeadName);
  if (head.empty()) return;
  const auto embedding = tensors_.try_emplace(kEmbeddingName, head.mapped());
  if (!embedding.second && embedding.first->second.bytes != head.mapped().bytes) {
    fail("{}: tie_word_embeddings is true, but {} differs from {}", folder.string(), kHeadName,
         kEmbeddingName);
  }
}

void PretrainedModel::check_against_config(const Path& folder) const {
  auto unclaimed = tensors_;
  const ModelLayout layout = ModelSpec(config_).layout();
  for (const Unit& unit : layout.units()) {
    for (const Parameter& parameter : unit.parameters) {
      const auto stored = unclaimed.extract(parameter.name);
      if (stored.empty()) fail("{}: the tensor {} is missing", folder.string(), parameter.name);
      if (stored.mapped().shape != parameter.shape) {
        fail("{}: {} has shape {}, but {} implies {}", folder.string(), parameter.name,
             shape_text(stored.mapped().shape), kConfigFileName, shape_text(parameter.shape));
      }
    }
  }
  if (!unclaimed.empty()) {
    fail("{}: the tensor {} has no place in the model that {} describes", folder.string(),
         unclaimed.begin()->first, kConfigFileName);
  }
}

DType PretrainedModel::dtype() const {
  std::map<DType, int64_t> elements;
  for (const auto& [name, tensor] : tensors_) elements[tensor.dtype] += element_count(tensor.shape);
  return std::ranges::max_element(elements, {}, [](const auto& each) { return each.second; })
      ->first;
}

Checksum PretrainedModel::checksum(const std::function<void()>& on_progress) const {
  Checksum checksum;
  for (const auto& tensor : tensors_) {
    checksum.add_in_parallel(tensor.second.bytes);
    on_progress();
  }
  return checksum;
}

void PretrainedModel::write(Executor& executor, const Unit& unit, const Range& range,
                            const Tensor& flat) const {
  // Small beside a step's buffers, so that loading never sets the arena's size.
  constexpr int64_t kChunkElements = int64_t{1} << 24;
  for (const Parameter& parameter : unit.parameters) {
    const StoredTensor& stored = tensors_.at(parameter.name);
    const Range wanted = range.overlap(parameter.range());
    for (int64_t first = wanted.begin; first < wanted.end; first += kChunkElements) {
      const int64_t count = std::min(kChunkElements, wanted.end - first);
      const Buffer staging = executor.arena().allocate(stored.dtype, {count});
      executor.upload(stored.bytes.data() + byte_count(stored.dtype, {first - parameter.offset}),
                      staging);
      copy(executor, staging, flat.slice(0, first - range.begin, count));
    }
  }
}

}  // namespace trainer
