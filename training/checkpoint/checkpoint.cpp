#include "checkpoint/checkpoint.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <charconv>

#include "checkpoint/together.h"
#include "formats/json.h"
#include "model/families/config_file.h"
#include "model/spec.h"

namespace trainer {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStepPrefix = "step-";
constexpr const char* kPartialSuffix = ".partial";

// Only this may send a resume back to an earlier checkpoint.
class DamageError : public SharedError {
 public:
  using SharedError::SharedError;
};

std::string shard_file_name(size_t rank, int ranks) {
  return formatted("rank-{:05}-of-{:05}.safetensors", rank, ranks);
}

std::vector<Path> entries_matching(const Path& folder,
                                   std::initializer_list<const char*> patterns) {
  std::vector<Path> paths;
  if (!is_directory(folder)) return paths;
  for (const auto& entry : fs::directory_iterator(folder)) {
    for (const char* pattern : patterns) {
      if (fnmatch(pattern, entry.path().filename().c_str(), 0) == 0) paths.push_back(entry);
    }
  }
  return paths;
}

// The files that mark a folder as a checkpoint, since no other program is likely to use their
// names.
std::vector<Path> identifying_files(const Path& checkpoint) {
  return entries_matching(checkpoint, {kChecksumFileName, "rank-[0-9]*-of-[0-9]*.safetensors"});
}

// Keeps any other files in the folder. If it is a symbolic link, its target is kept too.
void delete_checkpoint(const Path& checkpoint) {
  if (!is_taken(checkpoint)) return;
  if (!is_symlink(checkpoint) && is_directory(checkpoint)) {
    for (const Path& file : identifying_files(checkpoint)) remove(file);
    remove(checkpoint / kManifestFileName);
    if (is_empty(checkpoint)) return static_cast<void>(remove(checkpoint));
  }
  const Path kept = unused_path(Path(checkpoint).replace_extension().replace_extension(), ".kept");
  fs::rename(checkpoint, kept);
}

}  // namespace

Path CheckpointFolder::path_of(int64_t step) const {
  return folder_ / formatted("{}{:08}", kStepPrefix, step);
}

std::vector<int64_t> CheckpointFolder::steps() const {
  std::vector<int64_t> steps;
  for (const Path& path : entries_matching(folder_, {"step-*"})) {
    const std::string name = path.filename();
    int64_t step = 0;
    std::from_chars(name.data() + kStepPrefix.size(), name.data() + name.size(), step);
    if (path_of(step) != path || (is_directory(path) && is_empty(path))) continue;
    if (identifying_files(path).empty()) {
      fail("{} is not a checkpoint of stepfuse-train; move it, or choose another --output",
           path.string());
    }
    steps.push_back(step);
  }
  std::sort(steps.rbegin(), steps.rend());
  return steps;
}

size_t CheckpointFolder::stored_bytes() const {
  size_t bytes = 0;
  for (const int64_t step : steps()) {
    for (const Path& file : identifying_files(path_of(step))) bytes += file_size(file);
  }
  return bytes;
}

void CheckpointFolder::check_on_every_rank(const std::function<void()>& work) const {
  std::string other_fault;
  std::string damage;
  try {
    on_every_rank(team_, [&] {
      try {
        work();
      } catch (const NewerFormatError& error) {
        other_fault = error.what();
      } catch (const AccessError& error) {
        other_fault = error.what();
      }
    });
  } catch (const SharedError& error) {
    damage = error.what();
  }
  for (const std::string& fault : team_.exchange(other_fault)) {
    if (!fault.empty()) throw SharedError(fault);
  }
  if (!damage.empty()) throw DamageError(damage);
}

void CheckpointFolder::read_files(Checkpoint& checkpoint, int64_t step, size_t first_shard,
                                  size_t stride) const {
  const std::string name = checkpoint.folder = path_of(step);
  const auto renew_deadline = [&] { team_.begin("checking " + name); };
  renew_deadline();
  const Manifest& manifest = checkpoint.manifest = read_manifest(checkpoint.folder);
  if (manifest.step != step) fail("{} holds step {}", name, manifest.step);
  checkpoint.config = parse_config(manifest.config_json, "the model of " + name);
  for (size_t shard = first_shard; shard < manifest.shards.size(); shard += stride) {
    verify_shard_file(checkpoint.folder, manifest.shards[shard], renew_deadline);
  }
}

Checkpoint CheckpointFolder::open(int64_t step) const {
  const Placement& place = team_.placement();
  Checkpoint checkpoint;
  const auto map_files = [&] {
    checkpoint.files = std::make_unique<ShardFiles>(
        checkpoint.folder, checkpoint.manifest,
        ModelSpec(checkpoint.config, checkpoint.manifest.lora).layout());
  };
  const auto open_together = [&] {
    // Each file is read through by one rank.
    check_on_every_rank([&] { read_files(checkpoint, step, place.rank, place.ranks); });
    check_on_every_rank(map_files);
  };
  try {
    open_together();
    return checkpoint;
  } catch (const DamageError&) {
    if (place.ranks == 1) throw;
  }

  // Rank 0 would rename the checkpoint, so it must see the damage for itself.
  check_on_every_rank([&] {
    if (place.rank != 0) return;
    read_files(checkpoint, step, 0, 1);
    map_files();
  });
  try {
    retry_together(team_, retry_timeout_, open_together);
  } catch (const SharedError& error) {
    throw SharedError(
        "{} is whole on rank 0, but not on every rank; all ranks must share --output: {}",
        path_of(step).string(), error.what());
  }
  return checkpoint;
}

Checkpoint CheckpointFolder::open_latest(
    const std::function<void(const std::string&)>& on_damage) const {
  // Machines may see a network folder differently for a while, so all follow rank 0's list.
  std::vector<int64_t> listed;
  on_first_rank(team_, [&] {
    listed = steps();
    if (listed.empty())
      fail("--resume: there is no checkpoint in {}; to start a run, leave --resume out",
           folder_.string());
  });
  std::string faults;
  for (const int64_t step : Json::parse(team_.exchange(Json(listed).dump()).front())) {
    try {
      return open(step);
    } catch (const DamageError& error) {
      on_damage(error.what());
      faults += formatted("{}{}", faults.empty() ? "" : "; ", error.what());
    }
  }
  throw SharedError("--resume: no checkpoint is whole: {}", faults);
}

Checkpoint CheckpointFolder::open_kept(int64_t step) const {
  on_first_rank(team_, [&] {
    const std::vector<int64_t> kept = steps();
    if (std::ranges::count(kept, step) > 0) return;
    fail("{} has no checkpoint of step {}; it has {}", folder_.string(), step,
         kept.empty() ? "none" : formatted("{}", fmt::join(kept.rbegin(), kept.rend(), ", ")));
  });
  return open(step);
}

void CheckpointFolder::set_aside_after(int64_t step) const {
  on_first_rank(team_, [&] {
    for (const int64_t later : steps()) {
      if (later > step) set_aside(path_of(later), ".damaged");
    }
  });
}

void CheckpointFolder::save(Manifest manifest, const ModelLayout& layout,
                            const std::vector<StateShard>& state, Transfer& transfer,
                            size_t others_kept) const {
  const Placement& place = team_.placement();
  const Path destination = path_of(manifest.step);
  const Path partial = destination.string() + kPartialSuffix;
  const auto write = [&] {
    ShardRecord own;
    on_every_rank(team_, [&] {
      own = write_shard_file(partial / shard_file_name(place.rank, place.ranks), layout, state,
                             transfer);
    });
    for (const std::string& text : team_.exchange(Json{own.file, own.bytes, own.crc32}.dump())) {
      const Json shard = Json::parse(text);
      manifest.shards.push_back({shard[0], shard[1], shard[2]});
    }
    on_first_rank(team_, [&] { write_manifest(partial, manifest); });
  };
  const auto publish = [&] {
    // An overwritten run's checkpoints go first if they would hide this one or have its name.
    const std::vector<int64_t> others = steps();
    if (!others.empty() && others.front() >= manifest.step) retire_all_but(0);
    publish_folder(partial, destination);
  };
  write_folder(
      team_, partial, write, [&] { delete_checkpoint(partial); }, publish);
  keep_latest(others_kept + 1, manifest.best ? std::optional(manifest.best->step) : std::nullopt);
}

// Renamed before they are deleted, so that a half-deleted one is never taken for a damaged one.
void CheckpointFolder::retire_all_but(size_t count, std::optional<int64_t> spared) const {
  const std::vector<int64_t> saved = steps();
  for (size_t index = count; index < saved.size(); ++index) {
    if (saved[index] != spared) set_aside(path_of(saved[index]), kPartialSuffix);
  }
}

void CheckpointFolder::keep_latest(size_t count, std::optional<int64_t> spared) const {
  team_.begin("deleting old checkpoints");
  on_first_rank(team_, [&] {
    retire_all_but(count, spared);
    for (const Path& path : entries_matching(folder_, {"step-[0-9]???????*.partial"})) {
      if (is_directory(path) && (is_empty(path) || !identifying_files(path).empty())) {
        delete_checkpoint(path);
      }
      team_.begin("deleting old checkpoints");
    }
  });
}

}  // namespace trainer
