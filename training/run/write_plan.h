#pragma once

#include "checkpoint/disk_room.h"
#include "run/job.h"

namespace trainer {

// What the job will write to its output folder.
WritePlan write_plan(const Job& job);

}  // namespace trainer
