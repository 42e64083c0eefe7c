// Takes the place of nccl_collectives.cpp in a build without NCCL.
#include "common/error.h"
#include "distributed/collectives.h"

namespace trainer {

std::unique_ptr<Collectives> open_nccl_collectives(Team& team) {
  fail("{} GPU ranks need NCCL, and this build has none", team.placement().ranks);
}

}  // namespace trainer
