#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <charconv>
#include <sstream>

#include "checkpoint/config_file.h"
#include "checkpoint/together.h"

namespace trainer {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStepPrefix = "step-";

std::string shard_file_name(size_t rank, int ranks) {
  return formatted("rank-{:05}-of-{:05}.safetensors", rank, ranks);
}

// The names in a folder that start as a checkpoint's does.
std::vector<std::string> step_names_in(const Path& folder) {
  std::vector<std::string> names;
  if (!is_directory(folder)) return names;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kStepPrefix)) names.push_back(name);
  }
  return names;
}

}  // namespace

Path CheckpointFolder::path_of(int64_t step) const {
  return folder_ / formatted("{}{:08}", kStepPrefix, step);
}

std::vector<int64_t> CheckpointFolder::steps() const {
  std::vector<int64_t> steps;
  for (const std::string& name : step_names_in(folder_)) {
    int64_t step = 0;
    std::from_chars(name.data() + kStepPrefix.size(), name.data() + name.size(), step);
    if (path_of(step).filename() == name) steps.push_back(step);
  }
  std::sort(steps.rbegin(), steps.rend());
  return steps;
}

Checkpoint CheckpointFolder::open(int64_t step) const {
  Checkpoint checkpoint;
  checkpoint.folder = path_of(step);
  const std::string name = checkpoint.folder;
  const Manifest& manifest = checkpoint.manifest;
  const auto renew_deadline = [&] { team_.begin("checking " + name); };
  renew_deadline();

  // Only damage may send a resume back to an earlier checkpoint, so other faults are kept apart.
  const auto check_on_every_rank = [&](const std::function<void()>& work) {
    std::string other_fault;
    on_every_rank(team_, [&] {
      try {
        work();
      } catch (const NewerFormatError& error) {
        other_fault = error.what();
      } catch (const AccessError& error) {
        other_fault = error.what();
      }
    });
    for (const std::string& fault : team_.exchange(other_fault)) {
      if (!fault.empty()) throw Error(fault);
    }
  };
  check_on_every_rank([&] {
    checkpoint.manifest = read_manifest(checkpoint.folder);
    if (manifest.step != step) fail("{} holds step {}", name, manifest.step);
    checkpoint.config = parse_config(manifest.config_json, "the model of " + name);
    // Each file is read through by one rank.
    const Placement& place = team_.placement();
    for (size_t shard = place.rank; shard < manifest.shards.size(); shard += place.ranks) {
      verify_shard_file(checkpoint.folder, manifest.shards[shard], renew_deadline);
    }
  });
  check_on_every_rank([&] {
    checkpoint.files =
        std::make_unique<ShardFiles>(checkpoint.folder, manifest, ModelLayout(checkpoint.config));
  });
  return checkpoint;
}

Checkpoint CheckpointFolder::open_latest(
    const std::function<void(const std::string&)>& on_damage) const {
  // Machines may see a network folder differently for a while, so all follow rank 0's list.
  std::string listed;
  on_first_rank(team_, [&] {
    for (const int64_t step : steps()) listed += formatted("{} ", step);
    if (listed.empty()) fail("--resume: there is no checkpoint in {}", folder_.string());
  });
  std::istringstream candidates(team_.exchange(listed).front());
  std::string faults;
  for (int64_t step = 0; candidates >> step;) {
    try {
      return open(step);
    } catch (const SharedError& error) {
      on_damage(error.what());
      faults += formatted("{}{}", faults.empty() ? "" : "; ", error.what());
    }
  }
  throw SharedError(formatted("--resume: no checkpoint is whole: {}", faults));
}

void CheckpointFolder::set_aside_after(int64_t step) const {
  on_first_rank(team_, [&] {
    for (const int64_t later : steps()) {
      if (later > step) publish_folder(path_of(later), path_of(later).string() + ".damaged");
    }
  });
}

Path CheckpointFolder::save(Manifest manifest, const ModelLayout& layout,
                            const std::vector<StateShard>& state, Transfer& transfer) const {
  const Placement& place = team_.placement();
  Path destination = path_of(manifest.step);
  write_folder(team_, destination, [&](const Path& partial) {
    ShardRecord own;
    on_every_rank(team_, [&] {
      own = write_shard_file(partial / shard_file_name(place.rank, place.ranks), layout, state,
                             transfer);
    });
    for (const std::string& text : team_.exchange(formatted("{} {}", own.bytes, own.crc32))) {
      ShardRecord record;
      record.file = shard_file_name(manifest.shards.size(), place.ranks);
      std::istringstream(text) >> record.bytes >> record.crc32;
      manifest.shards.push_back(record);
    }
    on_first_rank(team_, [&] { write_manifest(partial, manifest); });
  });
  return destination;
}

void CheckpointFolder::keep_latest(size_t count) const {
  team_.begin("deleting old checkpoints");
  on_first_rank(team_, [&] {
    // Renamed first, so that a half-deleted checkpoint is never taken for a damaged one.
    const std::vector<int64_t> saved = steps();
    for (size_t index = count; index < saved.size(); ++index) {
      const Path old = path_of(saved[index]);
      publish_folder(old, old.string() + kPartialSuffix);
    }
    for (const std::string& name : step_names_in(folder_)) {
      if (name.ends_with(kPartialSuffix)) remove_all(folder_ / name);
    }
  });
}

}  // namespace trainer
