// What a launcher's variables and the flags say of this process's place in a job.
#pragma once

#include <cstdint>
#include <optional>

#include "distributed/socket.h"
#include "distributed/team.h"

namespace trainer {

// Our own launcher opens rank 0's listener, so that no other job can take the port meanwhile.
constexpr const char* kListenerVariable = "STEPFUSE_LISTENER";

// Names the job, in place of whatever a launcher says.
constexpr const char* kJobVariable = "STEPFUSE_JOB_ID";

// Tells apart jobs that were given one address. Each part is a hash, or 0 if there is none.
struct JobId {
  uint64_t launch = 0;
  uint64_t allocation = 0;  // Slurm's job, whose variables a rank started through ssh lacks

  [[nodiscard]] bool matches(const JobId& other) const {
    return launch == other.launch &&
           (allocation == other.allocation || allocation == 0 || other.allocation == 0);
  }
};

struct Assignment {
  Placement placement;
  JobId job{};
  bool knows_local_ranks = false;  // otherwise the placement's local half is to be found out
  bool may_have_mpi = false;       // the launcher is one that can start MPI jobs

  [[nodiscard]] bool on_one_machine() const {
    return knows_local_ranks && placement.local_ranks == placement.ranks;
  }
};

// Nothing unless a launcher made this process one of several.
std::optional<Assignment> read_assignment(const TeamOptions& options);

// --rendezvous, or else MASTER_ADDR and the port after MASTER_PORT, which torchrun holds itself.
std::optional<Address> read_rendezvous(const TeamOptions& options);

// The threads that each of a machine's CPU ranks can keep busy.
int threads_per_rank(int local_ranks);

}  // namespace trainer
