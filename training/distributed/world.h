#pragma once

#include <cstddef>
#include <memory>

#include "common/immovable.h"
#include "distributed/team.h"

namespace trainer {

// Moves host memory between all the ranks. Sizes are of one rank's part, and fit an int.
class World : Immovable {
 public:
  virtual ~World() = default;

  // `received` gets every rank's part, by rank.
  virtual void all_gather(const char* part, char* received, size_t part_bytes) = 0;
  // `parts` has one for each rank, and `received` gets the one that each rank had for this one.
  virtual void all_to_all(const char* parts, char* received, size_t part_bytes) = 0;
  // Waits for the other ranks, so it is no job for a destructor.
  virtual void finish() = 0;
};

// Fails, naming `what`, in a build without MPI.
void require_mpi(const char* what);

// Null unless the launcher is one that this build's MPI can join.
std::unique_ptr<World> join_mpi_world(const Placement& placement);

}  // namespace trainer
