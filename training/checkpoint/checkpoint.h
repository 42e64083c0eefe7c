// Saving and finding the checkpoints of one run. Every rank must make each call.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/manifest.h"
#include "checkpoint/shard_files.h"
#include "model/config.h"
#include "ranks/team.h"

namespace trainer {

// A checkpoint whose every file has been checked.
struct Checkpoint {
  Path folder;
  Manifest manifest;
  ModelConfig config;
  std::unique_ptr<ShardFiles> files;
};

// DIR/checkpoints.
class CheckpointFolder {
 public:
  CheckpointFolder(Path folder, Team& team) : folder_(std::move(folder)), team_(team) {}

  // The steps of the checkpoints that were finished, the latest first. Any rank may ask alone.
  [[nodiscard]] std::vector<int64_t> steps() const;

  // The latest that is whole. `on_damage` is told what is wrong with each later one.
  [[nodiscard]] Checkpoint open_latest(
      const std::function<void(const std::string&)>& on_damage) const;

  // Renames the checkpoints after `step`, so that damaged ones are not counted among those kept.
  void set_aside_after(int64_t step) const;

  // Writes a checkpoint, which appears whole or not at all, and returns its folder. The manifest's
  // list of shards is filled in here.
  Path save(Manifest manifest, const ModelLayout& layout, const std::vector<StateShard>& state,
            Transfer& transfer) const;

  // Deletes all but the latest `count`, and what saves that were cut short have left.
  void keep_latest(size_t count) const;

 private:
  [[nodiscard]] Path path_of(int64_t step) const;
  [[nodiscard]] Checkpoint open(int64_t step) const;

  Path folder_;
  Team& team_;
};

}  // namespace trainer
