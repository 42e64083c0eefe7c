// Whether the disk can take what a run will write.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/files.h"

namespace trainer {

struct WritePlan {
  size_t model_bytes = 0;       // 0 if none is exported
  size_t checkpoint_bytes = 0;  // of one
  int ranks = 1;
  int64_t saves = 0;  // the most that the run can make
  int64_t kept = 0;   // at least 1, if there are saves
  // Of the existing checkpoints, which this run's will replace.
  size_t stored_bytes = 0;
  bool replaces_all = false;  // the first save deletes them all, as with --overwrite
  size_t adapter_bytes = 0;   // 0 if none is exported

  // The peak increase in disk use, if `later_bytes` of exports follow the last checkpoint.
  [[nodiscard]] size_t peak_growth(size_t later_bytes) const;
};

// Throws an Error that says what is needed. No folder need exist yet.
void check_disk_room(const WritePlan& plan, const Path& checkpoints, const Path& model,
                     const Path& adapter);

}  // namespace trainer
