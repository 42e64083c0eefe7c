// What open_collectives chooses between.
#pragma once

#include <memory>

#include "distributed/collectives.h"

namespace trainer {

std::unique_ptr<Collectives> open_host_collectives(Team& team);

// On this thread's current GPU.
std::unique_ptr<Collectives> open_nccl_collectives(Team& team);

}  // namespace trainer
