// A checkpoint's manifest.json. docs/checkpoints.md specifies it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/error.h"
#include "common/files.h"
#include "common/tensor.h"
#include "model/lora_spec.h"

namespace trainer {

inline constexpr const char* kManifestFileName = "manifest.json";
inline constexpr const char* kChecksumFileName = "manifest.crc32";

// Values by name, as text that loses no precision.
using Settings = std::map<std::string, std::string>;

struct ShardRecord {
  std::string file;
  size_t bytes = 0;
  std::string crc32;
};

// The lowest validation loss of a run so far.
struct BestStep {
  int64_t step = 0;
  double loss = 0;
  std::string measured_on;  // only losses on the same data can be compared
};

// What a run has spent, over all its resumes.
struct RunTotals {
  int64_t tokens = 0;
  double seconds = 0;
};

struct Manifest {
  int64_t step = 0;           // the last that was taken
  int64_t updates_made = 0;   // the steps that were not skipped
  int64_t next_sequence = 0;  // the data position, counted through all epochs
  std::string data;           // the data's fingerprint
  Settings identities;  // of the data, the model and its tokenizer; a checkpoint may have none
  std::string config_json;
  DType dtype = kF32;
  DType state_dtype = kF32;
  Settings flags;  // the recorded flags, by name without the dashes
  std::vector<ShardRecord> shards;
  std::optional<LoraSpec> lora{};  // with it, the shards hold only the adapters and their state
  std::optional<RunTotals> totals{};
  std::optional<BestStep> best{};  // with --keep-best
};

// A checkpoint that is not damaged, but that a later release wrote.
class NewerFormatError : public Error {
 public:
  using Error::Error;
};

// "fp32", "bf16" or "int8".
const char* dtype_name(DType dtype);

void write_manifest(const Path& folder, const Manifest& manifest);
Manifest read_manifest(const Path& folder);

}  // namespace trainer
