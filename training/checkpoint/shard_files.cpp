#include "checkpoint/shard_files.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>

#include "common/checksum.h"

namespace trainer {
namespace {

struct StateKind {
  const char* name;
  Tensor StateShard::*tensor;
  bool is_scale = false;  // with an element for each block of moments
};

constexpr std::array<StateKind, 6> kStateKinds{
    {{"weights", &StateShard::weights},
     {"master", &StateShard::master},
     {"exp_avg", &StateShard::exp_avg},
     {"exp_avg_sq", &StateShard::exp_avg_sq},
     {"exp_avg_scale", &StateShard::exp_avg_scale, true},
     {"exp_avg_sq_scale", &StateShard::exp_avg_sq_scale, true}}};

// A tensor of a checkpoint, whole, and where it lies in its unit's state.
struct Entry {
  std::string name;
  Range range;
};

std::vector<Entry> entries_of(const StateKind& kind, const Unit& unit) {
  if (!unit.trained) return {};
  const auto name = [&](const Parameter& parameter) {
    return formatted("{}/{}", kind.name, parameter.name);
  };
  // A block may span parameters, so all of a unit's scales go by the name of its first.
  if (kind.is_scale) return {{name(unit.parameters.front()), {0, moment_blocks(unit.size)}}};
  std::vector<Entry> entries;
  entries.reserve(unit.parameters.size());
  for (const Parameter& parameter : unit.parameters)
    entries.push_back({name(parameter), parameter.range()});
  return entries;
}

// Nothing if such a checkpoint lacks the kind.
std::optional<DType> dtype_of(const StateKind& kind, DType weights, DType state) {
  if (kind.tensor == &StateShard::weights) return weights;
  if (kind.tensor == &StateShard::master && (weights == kF32 || state != kF32)) return std::nullopt;
  if (kind.is_scale) return state == kI8 ? std::optional(kF32) : std::nullopt;
  return state;
}

// Calls visit(entry, its dtype) for all that a checkpoint of these dtypes holds.
void for_each_entry(const ModelLayout& layout, DType weights, DType state,
                    const std::function<void(const Entry&, DType)>& visit) {
  for (const StateKind& kind : kStateKinds) {
    for (const Unit& unit : layout.units()) {
      const std::optional<DType> dtype = dtype_of(kind, unit.dtype.value_or(weights), state);
      if (!dtype) continue;
      for (const Entry& entry : entries_of(kind, unit)) visit(entry, *dtype);
    }
  }
}

// A stretch of one entry on the device.
struct Piece {
  std::string name;
  int64_t first = 0;  // in the flattened entry
  Tensor flat;
};

std::vector<Piece> pieces_of(const ModelLayout& layout, const std::vector<StateShard>& state) {
  std::vector<Piece> pieces;
  for (const StateKind& kind : kStateKinds) {
    for (const StateShard& shard : state) {
      const Tensor& flat = shard.*kind.tensor;
      if (!flat.given()) continue;
      const int64_t first = kind.is_scale ? shard.first / kMomentBlock : shard.first;
      for (const auto& [name, range] : entries_of(kind, layout.units()[shard.unit])) {
        const Range own = range.overlap({first, first + flat.shape[0]});
        if (own.size() == 0) continue;
        pieces.push_back(
            {name, own.begin - range.begin, flat.slice(0, own.begin - first, own.size())});
      }
    }
  }
  // The widest first, so that every tensor in a file is aligned.
  std::stable_partition(pieces.begin(), pieces.end(),
                        [](const Piece& piece) { return piece.flat.dtype == kF32; });
  return pieces;
}

}  // namespace

size_t checkpoint_bytes(const ModelLayout& layout, DType weights, DType state) {
  size_t bytes = 0;
  for_each_entry(layout, weights, state, [&](const Entry& entry, DType dtype) {
    bytes += byte_count(dtype, {entry.range.size()});
  });
  return bytes;
}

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
    const SafetensorsFile& file = files_.emplace_back(path, std::vector{kF32, kBF16, kI8});
    for (const auto& [key, tensor] : file.tensors()) {
      const size_t mark = key.rfind('@');
      const char* const end = key.data() + key.size();
      int64_t first = -1;
      if (mark == std::string::npos || std::from_chars(&key[mark + 1], end, first).ptr != end ||
          tensor.shape.size() != 1 || !pieces_[key.substr(0, mark)].emplace(first, tensor).second) {
        fail("{}: the tensor {} has no place in a checkpoint", path, key);
      }
    }
  }

  for_each_entry(layout, manifest.dtype, manifest.state_dtype,
                 [&](const Entry& entry, DType dtype) {
                   check_covers(folder, entry.name, dtype, entry.range.size());
                 });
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
