#include "checkpoint/shard_files.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "common/checksum.h"

namespace trainer {
namespace {

struct StateKind {
  const char* name;
  Tensor StateShard::*tensor;
};

constexpr std::array<StateKind, 4> kStateKinds{{{"weights", &StateShard::weights},
                                                {"master", &StateShard::master},
                                                {"exp_avg", &StateShard::exp_avg},
                                                {"exp_avg_sq", &StateShard::exp_avg_sq}}};

std::string state_name(const StateKind& kind, const Parameter& parameter) {
  return formatted("{}/{}", kind.name, parameter.name);
}

// A stretch of one parameter's state on the device.
struct Piece {
  std::string name;
  int64_t first = 0;  // in the flattened parameter
  Tensor flat;
};

std::vector<Piece> pieces_of(const ModelLayout& layout, const std::vector<StateShard>& state) {
  std::vector<Piece> pieces;
  for (const StateKind& kind : kStateKinds) {
    for (const StateShard& shard : state) {
      const Tensor& flat = shard.*kind.tensor;
      if (!flat.given()) continue;
      for (const Parameter& parameter : layout.units()[shard.unit].parameters) {
        const int64_t begin = std::max(shard.first, parameter.offset);
        const int64_t end = std::min(shard.first + flat.shape[0],
                                     parameter.offset + element_count(parameter.shape));
        if (begin >= end) continue;
        pieces.push_back({state_name(kind, parameter), begin - parameter.offset,
                          flat.slice(0, begin - shard.first, end - begin)});
      }
    }
  }
  // The widest first, so that every tensor in a file is aligned.
  std::stable_partition(pieces.begin(), pieces.end(),
                        [](const Piece& piece) { return piece.flat.dtype == kF32; });
  return pieces;
}

}  // namespace

ShardRecord write_shard_file(const Path& path, const ModelLayout& layout,
                             const std::vector<StateShard>& state, Transfer& transfer) {
  const std::vector<Piece> pieces = pieces_of(layout, state);
  std::vector<TensorEntry> entries;
  entries.reserve(pieces.size());
  for (const Piece& piece : pieces) {
    entries.push_back(
        {formatted("{}@{}", piece.name, piece.first), piece.flat.dtype, piece.flat.sizes()});
  }

  OutputFile file(path);
  Checksum checksum;
  size_t size = 0;
  const auto append = [&](std::string_view bytes) {
    file.write(bytes);
    checksum.add(bytes);
    size += bytes.size();
  };
  append(safetensors_header(entries));
  for (const Piece& piece : pieces) transfer.download(piece.flat, append);
  file.sync();
  return {path.filename(), size, checksum.text()};
}

void verify_shard_file(const Path& folder, const ShardRecord& record,
                       const std::function<void()>& on_progress) {
  const std::string path = folder / record.file;
  const MappedFile file(path);
  if (file.bytes().size() != record.bytes) {
    fail("{} is damaged: it has {} bytes, but was written with {}", path, file.bytes().size(),
         record.bytes);
  }
  Checksum checksum;
  for (size_t done = 0; done < record.bytes; done += kTransferChunkBytes) {
    checksum.add(file.bytes().substr(done, kTransferChunkBytes));
    on_progress();
  }
  if (checksum.text() != record.crc32) {
    fail("{} is damaged: its checksum is {}, but was {}", path, checksum.text(), record.crc32);
  }
}

ShardFiles::ShardFiles(const Path& folder, const Manifest& manifest, const ModelLayout& layout) {
  for (const ShardRecord& record : manifest.shards) {
    const std::string path = folder / record.file;
    for (const auto& [key, tensor] : files_.emplace_back(path).tensors()) {
      const size_t mark = key.rfind('@');
      const char* const end = key.data() + key.size();
      int64_t first = -1;
      if (mark == std::string::npos || std::from_chars(&key[mark + 1], end, first).ptr != end ||
          tensor.shape.size() != 1 || !pieces_[key.substr(0, mark)].emplace(first, tensor).second) {
        fail("{}: the tensor {} has no place in a checkpoint", path, key);
      }
    }
  }

  const bool has_master = manifest.dtype != kF32 && manifest.state_dtype == kF32;
  for (const StateKind& kind : kStateKinds) {
    if (kind.tensor == &StateShard::master && !has_master) continue;
    const DType dtype = kind.tensor == &StateShard::weights ? manifest.dtype : manifest.state_dtype;
    for (const Unit& unit : layout.units()) {
      if (!unit.trained && kind.tensor != &StateShard::weights) continue;
      for (const Parameter& parameter : unit.parameters) {
        check_covers(folder, state_name(kind, parameter), dtype, element_count(parameter.shape));
      }
    }
  }
}

void ShardFiles::check_covers(const Path& folder, const std::string& name, DType dtype,
                              int64_t size) const {
  const auto found = pieces_.find(name);
  if (found == pieces_.end()) fail("{}: the tensor {} is missing", folder.string(), name);
  int64_t covered = 0;
  bool fitting = true;
  for (const auto& [first, piece] : found->second) {
    fitting = fitting && first == covered && piece.dtype == dtype;
    covered += piece.shape[0];
  }
  if (!fitting || covered != size) {
    fail("{}: the pieces of {} do not make up its {} elements of {}", folder.string(), name, size,
         dtype_name(dtype));
  }
}

void ShardFiles::load(const ModelLayout& layout, const std::vector<StateShard>& state,
                      Transfer& transfer) const {
  for (const Piece& wanted : pieces_of(layout, state)) {
    for (const auto& [first, stored] : pieces_.at(wanted.name)) {
      const int64_t begin = std::max(first, wanted.first);
      const int64_t end = std::min(first + stored.shape[0], wanted.first + wanted.flat.shape[0]);
      if (begin >= end) continue;
      transfer.upload(stored.bytes.substr(byte_count(stored.dtype, {begin - first}),
                                          byte_count(stored.dtype, {end - begin})),
                      wanted.flat.slice(0, begin - wanted.first, end - begin));
    }
  }
}

}  // namespace trainer
