// Takes the place of mpi_world.cpp in a build without MPI.
#include "common/error.h"
#include "distributed/world.h"

namespace trainer {

void require_mpi(const char* what) { fail("{} needs MPI, and this build has none", what); }

std::unique_ptr<World> join_mpi_world(const Placement& /*placement*/) { return nullptr; }

}  // namespace trainer
