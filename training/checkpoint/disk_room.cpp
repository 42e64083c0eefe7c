#include "checkpoint/disk_room.h"

#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <limits>

#include "common/error.h"

namespace trainer {
namespace {

struct Disk {
  dev_t device = 0;
  size_t free_bytes = std::numeric_limits<size_t>::max();
};

Disk disk_of(const Path& folder) {
  Path existing = absolute(folder);
  struct stat status = {};
  while (stat(existing.c_str(), &status) != 0 && existing.has_relative_path()) {
    existing = existing.parent_path();
  }
  Disk disk{.device = status.st_dev};
  // Some network file systems report no size.
  std::error_code error;
  const std::filesystem::space_info size = space(existing, error);
  if (!error && size.capacity > 0) disk.free_bytes = size.available;
  return disk;
}

void require_room(const WritePlan& plan, size_t needed, const Disk& disk, const Path& folder) {
  if (needed <= disk.free_bytes) return;
  const size_t export_bytes = plan.model_bytes + plan.adapter_bytes;
  const char* const exports = plan.adapter_bytes == 0 ? "The model takes"
                              : plan.model_bytes == 0 ? "The adapter takes"
                                                      : "The model and the adapter take";
  const std::string remedy =
      needed <= export_bytes
          ? ""
          : formatted(" and each checkpoint {}. A lower --keep-checkpoints needs less",
                      byte_size_text(plan.checkpoint_bytes));
  fail("no room on the disk for {}: the run needs {}, and {} is free. {} {}{}", folder.string(),
       byte_size_text(needed), byte_size_text(disk.free_bytes), exports,
       byte_size_text(export_bytes), remedy);
}

}  // namespace

size_t WritePlan::peak_growth(size_t later_bytes) const {
  if (saves == 0) return later_bytes;
  const auto held_after = [&](int64_t count) {
    if (count == 0) return stored_bytes;
    const size_t all = (replaces_all ? 0 : stored_bytes) + std::min(count, kept) * checkpoint_bytes;
    return std::min(all, kept * checkpoint_bytes);
  };
  // An old checkpoint goes only once the new one is whole.
  const size_t saving = std::max(held_after(0), held_after(saves - 1)) + checkpoint_bytes;
  return std::max(saving, held_after(saves) + later_bytes) - stored_bytes;
}

void check_disk_room(const WritePlan& plan, const Path& checkpoints, const Path& model,
                     const Path& adapter) {
  const size_t shard_bytes = plan.saves > 0 ? plan.checkpoint_bytes / plan.ranks : 0;
  const size_t largest_file = std::max({plan.model_bytes, plan.adapter_bytes, shard_bytes});
  if (rlimit limit = {}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < largest_file) {
    fail("no room for the run's files: one takes {}, and `ulimit -f` allows {}",
         byte_size_text(largest_file), byte_size_text(limit.rlim_cur));
  }
  const auto exported_to = [&](const Disk& disk) {
    return (disk_of(model).device == disk.device ? plan.model_bytes : 0) +
           (disk_of(adapter).device == disk.device ? plan.adapter_bytes : 0);
  };
  for (const Path& folder : {model, adapter}) {
    const Disk disk = disk_of(folder);
    require_room(plan, exported_to(disk), disk, folder);
  }
  const Disk disk = disk_of(checkpoints);
  require_room(plan, plan.peak_growth(exported_to(disk)), disk, checkpoints.parent_path());
}

}  // namespace trainer
