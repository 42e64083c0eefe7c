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
  // Of the checkpoints that are there, and that the run's own will replace.
  size_t stored_bytes = 0;
  bool replaces_all = false;  // with its first, and not one by one

  // The most by which the checkpoints grow, with so many bytes of a model written after them.
  [[nodiscard]] size_t peak_growth(size_t later_bytes) const;
};

// Throws an Error that says what is needed. Neither folder need exist yet.
void check_disk_room(const WritePlan& plan, const Path& checkpoints, const Path& model);

}  // namespace trainer
