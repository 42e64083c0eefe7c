// A checkpoint's tensors: the state of the trained parameters. They are named by parameter, so the
// files say nothing of how the trainer cuts its units, and any number of ranks can read them.
#pragma once

#include <list>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"
#include "checkpoint/transfer.h"
#include "formats/safetensors.h"
#include "parameters/layout.h"
#include "parameters/state_shard.h"

namespace trainer {

// Of all ranks' tensors, in a model and with optimizer state of these dtypes.
size_t checkpoint_bytes(const ModelLayout& layout, DType weights, DType state);

// Writes this rank's state to one file, and returns once that is on the disk.
ShardRecord write_shard_file(const Path& path, const ModelLayout& layout,
                             const std::vector<StateShard>& state, Transfer& transfer);

// Checks a file's size and checksum. `on_progress` is called often.
void verify_shard_file(const Path& folder, const ShardRecord& record,
                       const std::function<void()>& on_progress);

// The files of one checkpoint, mapped. Opening them reads their headers alone, and checks that they
// hold each element of the state that the manifest describes exactly once.
class ShardFiles {
 public:
  ShardFiles(const Path& folder, const Manifest& manifest, const ModelLayout& layout);

  void load(const ModelLayout& layout, const std::vector<StateShard>& state,
            Transfer& transfer) const;

 private:
  void check_covers(const Path& folder, const std::string& name, DType dtype, int64_t size) const;

  std::list<SafetensorsFile> files_;
  // By "kind/parameter", and then by first element.
  std::map<std::string, std::map<int64_t, StoredTensor>> pieces_;
};

}  // namespace trainer
