#include "distributed/environment.h"

#include <fcntl.h>
#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <climits>
#include <cstdlib>

#include "common/error.h"
#include "common/hash.h"

namespace trainer {
namespace {

constexpr int kMostRanks = 1 << 16;
constexpr int kLastPort = 65535;

// Nothing unless all of the text is a number from `least` to `most`.
std::optional<int> parse_integer(const std::string& text, int least, int most) {
  int value = 0;
  const char* end = text.data() + text.size();
  const std::from_chars_result result = std::from_chars(text.data(), end, value);
  if (result.ec != std::errc() || result.ptr != end || value < least || value > most) {
    return std::nullopt;
  }
  return value;
}

// Fails if the variable is set to anything but such a number.
std::optional<int> integer_variable(const char* name, int least, int most) {
  const std::optional<std::string> text = variable(name);
  if (!text) return std::nullopt;
  const std::optional<int> value = parse_integer(*text, least, most);
  if (!value) fail("{}={} is not a whole number from {} to {}", name, *text, least, most);
  return value;
}

struct LauncherVariables {
  const char* rank;
  const char* ranks;
  const char* local_rank;
  const char* local_ranks;
  const char* launch;  // an id that all its ranks share
  Mpi mpi;
};

constexpr LauncherVariables kTorchrun{
    "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID", Mpi::kNone};
constexpr LauncherVariables kOpenMpi{
    "OMPI_COMM_WORLD_RANK",       "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE",       Mpi::kOpenMpi};
// MPICH's, and srun's with --mpi=pmi2.
constexpr LauncherVariables kPmi{"PMI_RANK",        "PMI_SIZE",  "MPI_LOCALRANKID",
                                 "MPI_LOCALNRANKS", "PMI_JOBID", Mpi::kMpich};

bool has_terminal() {
  const int terminal = open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (terminal >= 0) close(terminal);
  return terminal >= 0;
}

// `srun --pty` makes a shell task 0 of a step, and what is typed there inherits that task's
// variables. The tasks of an srun that is typed there have SLURM_PTY_PORT too, but no terminal.
bool typed_in_a_slurm_shell(const TeamOptions& options) {
  if (!variable("SLURM_PTY_PORT") || variable("SLURM_PROCID").value_or("0") != "0") return false;
  if (variable("SLURM_TASK_PID") == std::to_string(getpid())) return false;
  if (!options.rendezvous.empty() && !options.ranks) return false;
  const bool could_rendezvous = variable("MASTER_ADDR") || variable("PMIX_RANK");
  return !could_rendezvous || has_terminal();
}

// A batch script has the job's task count too, but no step. salloc's shell is a step whose number
// is reserved, and beyond any int.
bool outside_a_slurm_step() {
  return variable("SLURM_JOB_ID") &&
         !parse_integer(variable("SLURM_STEP_ID").value_or(""), 0, INT_MAX);
}

// Innermost first, since srun may have started mpirun, and either may have started torchrun.
std::optional<LauncherVariables> find_launcher(const TeamOptions& options) {
  if (variable(kTorchrun.ranks)) return kTorchrun;
  if (variable(kOpenMpi.ranks)) return kOpenMpi;
  const bool shell = typed_in_a_slurm_shell(options);
  if (variable(kPmi.ranks) && (variable(kPmi.local_ranks) || !shell)) return kPmi;
  const char* ranks = variable("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
  if (shell || outside_a_slurm_step() || !variable(ranks)) return std::nullopt;
  const bool one_node = variable("SLURM_STEP_NUM_NODES") == "1";
  // Any MPI that was built with PMIx can join the tasks of srun --mpi=pmix.
  const Mpi mpi = variable("PMIX_RANK") ? Mpi::kEither : Mpi::kNone;
  return LauncherVariables{"SLURM_PROCID",  ranks, "SLURM_PROCID", one_node ? ranks : nullptr,
                           "SLURM_STEP_ID", mpi};
}

uint64_t hash_of_variable(const char* name) {
  uint64_t hash = 0;
  for (const char letter : variable(name).value_or("")) {
    hash = keyed_hash(hash, static_cast<uint8_t>(letter));
  }
  return hash;
}

JobId read_job_id(const LauncherVariables& names) {
  if (variable(kJobVariable)) return {.launch = hash_of_variable(kJobVariable)};
  return {hash_of_variable(names.launch), hash_of_variable("SLURM_JOB_ID")};
}

}  // namespace

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

void set_variable(const char* name, const std::string& value) { setenv(name, value.c_str(), 1); }

void default_variable(const char* name, const std::string& value) {
  if (!variable(name)) set_variable(name, value);
}

std::optional<Assignment> read_assignment(const TeamOptions& options) {
  const std::optional<LauncherVariables> names = find_launcher(options);
  if (!names) return std::nullopt;
  const int ranks = *integer_variable(names->ranks, 1, kMostRanks);
  if (ranks == 1) return std::nullopt;
  const std::optional<int> rank = integer_variable(names->rank, 0, ranks - 1);
  if (!rank) fail("{} is set, but {} is not", names->ranks, names->rank);
  if (options.ranks.value_or(ranks) != ranks) {
    fail("--ranks {} contradicts the launcher's {}={}", *options.ranks, names->ranks, ranks);
  }

  Assignment assignment{.placement = {.rank = *rank, .ranks = ranks},
                        .job = read_job_id(*names),
                        .mpi = names->mpi,
                        .listener = integer_variable(kListenerVariable, 0, INT_MAX)};
  if (names->local_ranks != nullptr && variable(names->local_rank) &&
      variable(names->local_ranks)) {
    Placement& placement = assignment.placement;
    placement.local_ranks = *integer_variable(names->local_ranks, 1, ranks);
    placement.local_rank = *integer_variable(names->local_rank, 0, placement.local_ranks - 1);
    assignment.knows_local_ranks = true;
  }
  return assignment;
}

std::string Address::text() const {
  if (host.find(':') != std::string::npos) return formatted("[{}]:{}", host, port);
  return formatted("{}:{}", host, port);
}

std::optional<Address> parse_address(const std::string& text) {
  const size_t colon = text.rfind(':');
  if (colon == std::string::npos) return std::nullopt;
  std::string host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const std::optional<int> port = parse_integer(text.substr(colon + 1), 1, kLastPort);
  if (host.empty() || !port) return std::nullopt;
  return Address{host, *port};
}

std::optional<Address> read_rendezvous(const TeamOptions& options) {
  if (!options.rendezvous.empty()) {
    std::optional<Address> address = parse_address(options.rendezvous);
    if (!address) {
      fail("--rendezvous {} is not HOST:PORT with a port from 1 to {}", options.rendezvous,
           kLastPort);
    }
    return address;
  }
  const std::optional<std::string> host = variable("MASTER_ADDR");
  const std::optional<int> port = integer_variable("MASTER_PORT", 0, kLastPort - 1);
  if (!host || !port) return std::nullopt;
  return Address{*host, *port + 1};
}

int threads_per_rank(int local_ranks) { return std::max(1, omp_get_num_procs() / local_ranks); }

void set_nccl_variables(const TeamOptions& options, const Assignment& assignment) {
  // NCCL then takes its buffers at once, before memory is planned, and not in the first step.
  default_variable("NCCL_RUNTIME_CONNECT", "0");
  // Otherwise it would listen, with no authentication, on a network that the job has no use for.
  if (assignment.on_one_machine()) default_variable("NCCL_SOCKET_IFNAME", "lo");
  if (options.share_gpu) {
    // NCCL refuses two ranks on one GPU unless it takes them for different machines.
    set_variable("NCCL_HOSTID", formatted("stepfuse-rank-{}", assignment.placement.rank));
    set_variable("NCCL_SOCKET_IFNAME", "lo");
    set_variable("NCCL_IB_DISABLE", "1");
  }
  if (options.deterministic) {
    // Whether sums that are made in a switch repeat depends on its driver and its maker.
    set_variable("NCCL_NVLS_ENABLE", "0");
    set_variable("NCCL_COLLNET_ENABLE", "0");
  }
}

}  // namespace trainer
