// Saving and finding the checkpoints of one run. Every rank must make each call.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/manifest.h"
#include "checkpoint/shard_files.h"
#include "distributed/team.h"
#include "distributed/watchdog.h"
#include "model/config.h"

namespace trainer {

// A checkpoint whose every file has been checked.
struct Checkpoint {
  Path folder;
  Manifest manifest;
  ModelConfig config;
  std::unique_ptr<ShardFiles> files;
};

// DIR/checkpoints. It deletes no file but those that make up a checkpoint.
class CheckpointFolder {
 public:
  // A rank that cannot yet see what rank 0 sees in the folder retries for `retry_timeout`.
  CheckpointFolder(Path folder, Team& team, Seconds retry_timeout)
      : folder_(std::move(folder)), team_(team), retry_timeout_(retry_timeout) {}

  // Any rank may make these four calls alone.
  [[nodiscard]] const Path& path() const { return folder_; }
  [[nodiscard]] Path path_of(int64_t step) const;
  // The steps of the checkpoints that were finished, the latest first. Throws if something else
  // has a checkpoint's name.
  [[nodiscard]] std::vector<int64_t> steps() const;
  [[nodiscard]] size_t stored_bytes() const;

  // The latest that is intact. `on_damage` is told what is wrong with each later one.
  [[nodiscard]] Checkpoint open_latest(
      const std::function<void(const std::string&)>& on_damage) const;

  // That of `step`, which must be among those that are kept.
  [[nodiscard]] Checkpoint open_kept(int64_t step) const;

  // Renames the checkpoints after `step`, so that damaged ones are not counted among those kept.
  void set_aside_after(int64_t step) const;

  // Writes a checkpoint, which appears atomically. Only then does it delete all but `others_kept`
  // of the rest, and the manifest's best. The manifest's list of shards is filled in here.
  void save(Manifest manifest, const ModelLayout& layout, const std::vector<StateShard>& state,
            Transfer& transfer, size_t others_kept) const;

  // Deletes the remains of interrupted saves, and all but the latest `count` and the `spared` step.
  void keep_latest(size_t count, std::optional<int64_t> spared = {}) const;

 private:
  [[nodiscard]] Checkpoint open(int64_t step) const;
  void read_files(Checkpoint& checkpoint, int64_t step, size_t first_shard, size_t stride) const;
  void check_on_every_rank(const std::function<void()>& work) const;
  void retire_all_but(size_t count, std::optional<int64_t> spared = {}) const;

  Path folder_;
  Team& team_;
  Seconds retry_timeout_;
};

}  // namespace trainer
