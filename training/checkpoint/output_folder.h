#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/disk_room.h"
#include "checkpoint/export_folder.h"

namespace trainer {

// What to do with a run that the folder already holds.
enum class ExistingRun : uint8_t { kRefuse, kOverwrite, kResume };

// The folder of a run, which all ranks share. Every rank must make each call.
class OutputFolder : Immovable {
 public:
  // Changes nothing. `lora` is whether the run is known to write an adapter, and `timeout` is
  // --timeout.
  OutputFolder(Path folder, ExistingRun existing, bool lora, Team& team, Seconds timeout);
  ~OutputFolder();

  // A path under runs/ that no other run has, the same on every rank.
  static Path fresh_path(Team& team);

  // Takes the folder for this run. Call it before training, to fail early if the folder is
  // read-only, has no room or is not shared. It adds the folder's checkpoints to the plan.
  void claim(WritePlan plan, bool lora);
  void lock_if_present();

  [[nodiscard]] const Path& path() const { return folder_; }
  [[nodiscard]] const ExportFolder& model() const { return model_; }
  [[nodiscard]] const ExportFolder& adapter() const { return adapter_; }
  [[nodiscard]] const CheckpointFolder& checkpoints() const { return checkpoints_; }

  // Keeps the latest `kept` of this run's checkpoints, and none of a run that it overwrites.
  void save(const Manifest& manifest, const ModelLayout& layout,
            const std::vector<StateShard>& state, Transfer& transfer, size_t kept);
  // These two take model() or adapter(). The first is as ExportFolder::write.
  std::vector<Path> write(const ExportFolder& folder, const Export& contents, Transfer& transfer);
  // Clears away an earlier export that this run has outdated but does not replace, lest it be taken
  // for this run's. Only --overwrite deletes it. Says, on rank 0, what became of it.
  std::optional<std::string> retire(const ExportFolder& folder);

 private:
  void check_contents(bool lora) const;
  void check_every_rank_sees_it() const;
  [[nodiscard]] Path overwrite_mark() const { return folder_ / ".stepfuse-overwriting"; }
  void remove_overwrite_mark();

  Path folder_;
  ExistingRun existing_;
  Team& team_;
  Seconds retry_timeout_;
  CheckpointFolder checkpoints_;
  ExportFolder model_;
  ExportFolder adapter_;
  bool holds_old_checkpoints_;
  std::optional<WriteLock> lock_;  // held by rank 0
  bool created_ = false;           // by rank 0
  bool marked_ = false;            // rank 0 has written overwrite_mark()
};

}  // namespace trainer
