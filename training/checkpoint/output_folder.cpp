#include "checkpoint/output_folder.h"

#include <fmt/chrono.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <ctime>
#include <random>
#include <utility>

#include "checkpoint/adapter.h"
#include "checkpoint/together.h"
#include "model/families/config_file.h"

namespace trainer {
namespace {

// NFS remembers for up to a minute that a file was not there.
constexpr Seconds kLongestStaleView{65};

std::string random_name_for_all(Team& team) {
  return team.exchange(formatted("{:08x}", std::random_device()())).front();
}

}  // namespace

OutputFolder::OutputFolder(Path folder, ExistingRun existing, bool lora, Team& team,
                           Seconds timeout)
    : folder_(std::move(folder)),
      existing_(existing),
      team_(team),
      retry_timeout_(std::min(kLongestStaleView, timeout / 2)),
      checkpoints_(folder_ / "checkpoints", team, retry_timeout_),
      model_(folder_ / "model", {kConfigFileName, kWeightsFileName}, team),
      adapter_(folder_ / "adapter", {kAdapterConfigFileName, kAdapterWeightsFileName}, team),
      holds_old_checkpoints_(existing == ExistingRun::kOverwrite) {
  on_first_rank(team_, [&] { check_contents(lora); });
}

OutputFolder::~OutputFolder() {
  remove_overwrite_mark();
  // It fails unless the run wrote nothing.
  if (created_) rmdir(folder_.c_str());
}

Path OutputFolder::fresh_path(Team& team) {
  const std::string started =
      team.exchange(formatted("{:%Y%m%d-%H%M%S}", fmt::localtime(std::time(nullptr)))).front();
  return Path("runs") / formatted("{}-{}", started, random_name_for_all(team).substr(0, 4));
}

void OutputFolder::check_contents(bool lora) const {
  using Contents = ExportFolder::Contents;
  const bool resumable = !checkpoints_.steps().empty();
  const Contents model = model_.contents();
  const Contents adapter = adapter_.contents();
  const bool holds_a_run =
      resumable || model == Contents::kOurModel || adapter == Contents::kOurModel;
  const auto check_is_ours = [&](const ExportFolder& part, Contents found) {
    if (found == Contents::kOtherModel || (found == Contents::kOtherFiles && !holds_a_run)) {
      fail("{} was not written by stepfuse-train; move it, or choose another --output",
           part.path().string());
    }
  };
  check_is_ours(model_, model);
  if (lora) check_is_ours(adapter_, adapter);
  if (existing_ == ExistingRun::kResume && resumable && exists(overwrite_mark())) {
    fail(
        "--resume: a run with --overwrite was killed before it saved, so the checkpoints in {} are "
        "the earlier run's. Start again with --overwrite, or to go on with the earlier run, delete "
        "{}",
        folder_.string(), overwrite_mark().string());
  }
  if (existing_ != ExistingRun::kRefuse || !holds_a_run) return;
  fail("{} already holds a run; {}choose another --output, or pass --overwrite to replace it",
       folder_.string(), resumable ? "pass --resume to go on with it, " : "");
}

void OutputFolder::claim(WritePlan plan, bool lora) {
  on_first_rank(team_, [&] {
    created_ = !is_taken(folder_);
    make_writable_folder(folder_);
    if (!lock_) lock_.emplace(folder_);
    check_contents(lora);  // another run may have finished since the first look
    std::vector<Path> parts{checkpoints_.path(), model_.path()};
    if (lora) parts.push_back(adapter_.path());
    for (const Path& part : parts) {
      if (is_taken(part)) make_writable_folder(part);
    }
  });
  checkpoints_.keep_latest(SIZE_MAX);
  on_first_rank(team_, [&] {
    plan.stored_bytes = checkpoints_.stored_bytes();
    plan.replaces_all = holds_old_checkpoints_;
    check_disk_room(plan, checkpoints_.path(), model_.path(), adapter_.path());
    marked_ = holds_old_checkpoints_ && plan.stored_bytes > 0;
    if (marked_) {
      write_file(overwrite_mark(), "");
    } else {
      remove(overwrite_mark());
    }
  });
  if (team_.placement().ranks > 1) check_every_rank_sees_it();
}

void OutputFolder::remove_overwrite_mark() {
  if (std::exchange(marked_, false)) unlink(overwrite_mark().c_str());
}

void OutputFolder::check_every_rank_sees_it() const {
  const Path probe = folder_ / (".stepfuse-probe-" + random_name_for_all(team_));
  on_first_rank(team_, [&] { write_file(probe, "\n"); });
  std::string fault;
  try {
    retry_together(team_, retry_timeout_, [&] {
      team_.begin("looking for " + folder_.string());
      on_every_rank(team_, [&] { OutputFile(probe, 0); });
    });
  } catch (const SharedError& error) {
    fault = error.what();
  }
  on_first_rank(team_, [&] { remove(probe); });
  if (fault.empty()) return;
  throw SharedError(
      "all ranks must share the --output folder, but a file that rank 0 wrote in {} "
      "cannot be opened by all: {}",
      folder_.string(), fault);
}

void OutputFolder::lock_if_present() {
  on_first_rank(team_, [&] {
    if (is_directory(folder_)) lock_.emplace(folder_);
  });
}

void OutputFolder::save(const Manifest& manifest, const ModelLayout& layout,
                        const std::vector<StateShard>& state, Transfer& transfer, size_t kept) {
  checkpoints_.save(manifest, layout, state, transfer, holds_old_checkpoints_ ? 0 : kept - 1);
  holds_old_checkpoints_ = false;
  remove_overwrite_mark();
}

std::vector<Path> OutputFolder::write(const ExportFolder& folder, const Export& contents,
                                      Transfer& transfer) {
  std::vector<Path> kept = folder.write(contents, transfer,
                                        {.model = existing_ != ExistingRun::kRefuse,
                                         .tokenizer = existing_ == ExistingRun::kOverwrite});
  // A later --resume must not take the old run's steps for this one's.
  if (holds_old_checkpoints_) checkpoints_.keep_latest(0);
  return kept;
}

std::optional<std::string> OutputFolder::retire(const ExportFolder& folder) {
  std::optional<std::string> note;
  on_first_rank(team_, [&] {
    if (existing_ == ExistingRun::kRefuse || folder.contents() != ExportFolder::Contents::kOurModel)
      return;
    const std::string path = folder.path();
    if (existing_ == ExistingRun::kOverwrite) {
      folder.remove_ours();
      note = formatted("removed the earlier run's {}", path);
    } else {
      note = formatted("{} was out of date, and is now {}", path, set_aside(path, ".old").string());
    }
  });
  return note;
}

}  // namespace trainer
