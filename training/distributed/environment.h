// Environment variables: what a launcher tells a rank, and what a rank tells its libraries.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "distributed/team.h"

namespace trainer {

// An empty variable counts as unset.
std::optional<std::string> variable(const char* name);
void set_variable(const char* name, const std::string& value);
// Leaves the user's own setting alone.
void default_variable(const char* name, const std::string& value);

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

// The MPI whose library can join the launcher's job. Intel MPI and MVAPICH count as MPICH.
enum class Mpi : uint8_t { kNone, kOpenMpi, kMpich, kEither };

// This process's place in a job.
struct Assignment {
  Placement placement;
  JobId job{};
  bool knows_local_ranks = false;  // otherwise the ranks compare host names
  Mpi mpi = Mpi::kNone;
  std::optional<int> listener{};  // a listening socket that rank 0 has inherited

  [[nodiscard]] bool on_one_machine() const {
    return knows_local_ranks && placement.local_ranks == placement.ranks;
  }
};

// Nothing unless a launcher made this process one of several.
std::optional<Assignment> read_assignment(const TeamOptions& options);

struct Address {
  std::string host;
  int port = 0;

  // As parse_address reads it.
  [[nodiscard]] std::string text() const;
};

// "node1:29501", "10.0.0.1:29501" or "[::1]:29501".
std::optional<Address> parse_address(const std::string& text);

// --rendezvous, or else MASTER_ADDR and the port after MASTER_PORT, which torchrun holds itself.
std::optional<Address> read_rendezvous(const TeamOptions& options);

// The threads that each of a machine's CPU ranks can keep busy.
int threads_per_rank(int local_ranks);

// NCCL takes its settings from the environment, so this must come before it is first called.
void set_nccl_variables(const TeamOptions& options, const Assignment& assignment);

}  // namespace trainer
