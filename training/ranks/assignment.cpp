#include "ranks/assignment.h"

#include <omp.h>

#include <algorithm>
#include <array>

#include "common/error.h"
#include "ranks/variables.h"

namespace trainer {
namespace {

constexpr int kMostRanks = 1 << 16;

struct LauncherVariables {
  const char* rank;
  const char* ranks;
  const char* local_rank;
  const char* local_ranks;
  bool starts_mpi_jobs;
};

// Innermost first, since srun may have started mpirun, and either may have started torchrun.
constexpr std::array<LauncherVariables, 3> kLaunchers{{
    {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", false},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE", true},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", true},
}};

std::optional<LauncherVariables> find_launcher() {
  for (const LauncherVariables& launcher : kLaunchers) {
    if (variable(launcher.ranks)) return launcher;
  }
  // A batch script has the job's task count too, but only srun starts a step.
  const bool batch_script = variable("SLURM_JOB_ID") && !variable("SLURM_STEP_ID");
  const char* ranks = variable("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
  if (batch_script || !variable(ranks)) return std::nullopt;
  return LauncherVariables{"SLURM_PROCID", ranks, nullptr, nullptr, true};
}

}  // namespace

std::optional<Assignment> read_assignment(const TeamOptions& options) {
  const std::optional<LauncherVariables> names = find_launcher();
  if (!names) return std::nullopt;
  const int ranks = *integer_variable(names->ranks, 1, kMostRanks);
  if (ranks == 1) return std::nullopt;
  const std::optional<int> rank = integer_variable(names->rank, 0, ranks - 1);
  if (!rank) fail("{} is set, but {} is not", names->ranks, names->rank);
  if (options.ranks.value_or(ranks) != ranks) {
    fail("--ranks {} contradicts the launcher's {}={}", *options.ranks, names->ranks, ranks);
  }

  Assignment assignment{.placement = {.rank = *rank, .ranks = ranks},
                        .may_have_mpi = names->starts_mpi_jobs};
  if (names->local_rank != nullptr && variable(names->local_rank) && variable(names->local_ranks)) {
    Placement& placement = assignment.placement;
    placement.local_ranks = *integer_variable(names->local_ranks, 1, ranks);
    placement.local_rank = *integer_variable(names->local_rank, 0, placement.local_ranks - 1);
    assignment.knows_local_ranks = true;
  }
  return assignment;
}

std::optional<Address> read_rendezvous(const TeamOptions& options) {
  if (!options.rendezvous.empty()) {
    std::optional<Address> address = parse_address(options.rendezvous);
    if (!address) {
      fail("--rendezvous {} is not HOST:PORT with a port from 1 to {}", options.rendezvous,
           Address::kLastPort);
    }
    return address;
  }
  const std::optional<std::string> host = variable("MASTER_ADDR");
  const std::optional<int> port = integer_variable("MASTER_PORT", 0, Address::kLastPort - 1);
  if (!host || !port) return std::nullopt;
  return Address{*host, *port + 1};
}

int threads_per_rank(int local_ranks) { return std::max(1, omp_get_num_procs() / local_ranks); }

}  // namespace trainer
