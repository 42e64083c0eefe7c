#include "checkpoint/manifest.h"

#include <algorithm>

#include "common/checksum.h"
#include "formats/json.h"

namespace trainer {
namespace {

constexpr const char* kFormatName = "stepfuse-checkpoint";
constexpr int64_t kLatestVersion = 2;
// Far beyond any real count, and far from overflow.
constexpr int64_t kMaxCount = int64_t{1} << 60;

// The earliest that can hold the checkpoint, so that as many releases as possible read it.
int64_t version_of(const Manifest& manifest) {
  return manifest.state_dtype == kI8 || manifest.lora ? 2 : 1;
}

DType read_dtype(const Section& file, const char* key, const std::vector<DType>& dtypes) {
  std::vector<std::string> names(dtypes.size());
  std::ranges::transform(dtypes, names.begin(), dtype_name);
  return dtypes[file.choice(key, names)];
}

Settings read_settings(const Json& json, const Section& file, const char* key) {
  const Section section = file.section(key);
  Settings settings;
  for (const auto& item : member(json, key).items()) {
    settings[item.key()] = section.text(item.key().c_str());
  }
  return settings;
}

LoraSpec read_lora(const Json& json, const Section& lora) {
  constexpr int64_t kMaxRank = 1 << 24;
  if (!lora.has("alpha")) lora.reject("alpha", "a positive number");
  const Json& targets = member(json, "targets");
  const auto is_target = [](const Json& name) {
    return std::find(kLoraTargets.begin(), kLoraTargets.end(), name) != kLoraTargets.end();
  };
  if (!targets.is_array() || targets.empty() ||
      !std::all_of(targets.begin(), targets.end(), is_target))
    lora.reject("targets", "a list of linear layers");
  return {.rank = lora.integer("rank", 1, kMaxRank),
          .alpha = lora.positive_number("alpha", 0),
          .targets = targets.get<std::set<std::string>>()};
}

ShardRecord read_shard(const Section& shard) {
  const std::string file = shard.text("file");
  if (Path(file).has_parent_path()) shard.reject("file", "the name of a file in the folder");
  return {file, static_cast<size_t>(shard.integer("bytes", 0, kMaxCount)), shard.text("crc32")};
}

}  // namespace

const char* dtype_name(DType dtype) {
  if (dtype == kI8) return "int8";
  return dtype == kF32 ? "fp32" : "bf16";
}

void write_manifest(const Path& folder, const Manifest& manifest) {
  Json json{{"format", kFormatName},
            {"version", version_of(manifest)},
            {"step", manifest.step},
            {"updates_made", manifest.updates_made},
            {"next_sequence", manifest.next_sequence},
            {"data", manifest.data},
            {"identities", manifest.identities},
            {"model", parse_json_object(manifest.config_json, "the model's config")},
            {"dtype", dtype_name(manifest.dtype)},
            {"optimizer_state", dtype_name(manifest.state_dtype)},
            {"flags", manifest.flags}};
  if (const auto& lora = manifest.lora)
    json["lora"] = {{"rank", lora->rank}, {"alpha", lora->alpha}, {"targets", lora->targets}};
  if (const auto& totals = manifest.totals)
    json["totals"] = {{"tokens", totals->tokens}, {"seconds", totals->seconds}};
  if (const auto& best = manifest.best) {
    json["best"] = {
        {"step", best->step}, {"val_loss", best->loss}, {"measured_on", best->measured_on}};
  }
  for (const ShardRecord& shard : manifest.shards) {
    json["shards"].push_back(
        {{"file", shard.file}, {"bytes", shard.bytes}, {"crc32", shard.crc32}});
  }
  const std::string text = json.dump(2) + "\n";
  write_file(folder / kManifestFileName, text);
  write_file(folder / kChecksumFileName, Checksum().add(text).text() + "\n");
}

Manifest read_manifest(const Path& folder) {
  const std::string origin = folder / kManifestFileName;
  const MappedFile text(origin);
  const Json json = parse_json_object(text.bytes(), origin, kMaxTensorListBytes);
  const Section file(json, origin + ": ");
  if (file.text("format") != kFormatName) file.reject("format", kFormatName);
  // Before the checksum, which a later version may keep in another way.
  if (const int64_t version = file.integer("version", 1, kMaxCount); version > kLatestVersion) {
    throw NewerFormatError("{} has format version {}, and this release reads up to {}", origin,
                           version, kLatestVersion);
  }
  const MappedFile checksum(folder / kChecksumFileName);
  if (!checksum.bytes().starts_with(Checksum().add(text.bytes()).text())) {
    fail("{} is damaged: it does not match {}", origin, kChecksumFileName);
  }

  Manifest manifest;
  manifest.step = file.integer("step", 0, kMaxCount);
  manifest.updates_made = file.integer("updates_made", 0, manifest.step);
  manifest.next_sequence = file.integer("next_sequence", 0, kMaxCount);
  manifest.data = file.text("data");
  manifest.config_json = member(json, "model").dump();
  manifest.dtype = read_dtype(file, "dtype", {kF32, kBF16});
  manifest.state_dtype = read_dtype(file, "optimizer_state", {kF32, kBF16, kI8});
  manifest.identities = read_settings(json, file, "identities");
  manifest.flags = read_settings(json, file, "flags");
  if (file.has("lora")) manifest.lora = read_lora(member(json, "lora"), file.section("lora"));
  if (const Section totals = file.section("totals"); !totals.empty())
    manifest.totals = {totals.integer("tokens", 0, kMaxCount), totals.number("seconds")};
  if (const Section best = file.section("best"); !best.empty()) {
    manifest.best = {best.integer("step", 1, manifest.step), best.number("val_loss"),
                     best.text("measured_on")};
  }
  for (const Json& shard : member(json, "shards")) {
    manifest.shards.push_back(read_shard(Section(shard, origin + ": a shard's ")));
  }
  return manifest;
}

}  // namespace trainer
