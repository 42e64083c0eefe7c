#include <mpi.h>

#include <array>

#include "common/error.h"
#include "distributed/variables.h"
#include "distributed/world.h"

namespace trainer {
namespace {

// Under another implementation's launcher, MPI_Init aborts or makes each rank a job of its own.
#ifdef OPEN_MPI
constexpr const char* kOwnLauncherVariable = "OMPI_COMM_WORLD_SIZE";
#else
constexpr const char* kOwnLauncherVariable = "PMI_SIZE";
#endif

void check_mpi(int status, const char* action) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> cause{};
  int length = 0;
  MPI_Error_string(status, cause.data(), &length);
  fail("MPI failed to {}: {}", action, cause.data());
}

class MpiWorld final : public World {
 public:
  explicit MpiWorld(const Placement& placement) {
    int thread_support = 0;
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &thread_support), "start");
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    int rank = 0;
    int ranks = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (rank != placement.rank || ranks != placement.ranks) {
      fail("the launcher made this rank {} of {}, but MPI made it rank {} of {}", placement.rank,
           placement.ranks, rank, ranks);
    }
  }

  void all_gather(const char* part, char* received, size_t part_bytes) override {
    const int count = static_cast<int>(part_bytes);
    check_mpi(MPI_Allgather(part, count, MPI_BYTE, received, count, MPI_BYTE, MPI_COMM_WORLD),
              "gather from all ranks");
  }
  void all_to_all(const char* parts, char* received, size_t part_bytes) override {
    const int count = static_cast<int>(part_bytes);
    check_mpi(MPI_Alltoall(parts, count, MPI_BYTE, received, count, MPI_BYTE, MPI_COMM_WORLD),
              "send to all ranks");
  }
  void finish() override { check_mpi(MPI_Finalize(), "finish"); }
};

}  // namespace

void require_mpi(const char* /*what*/) {}

std::unique_ptr<World> join_mpi_world(const Placement& placement) {
  if (!variable(kOwnLauncherVariable) && !variable("PMIX_RANK")) return nullptr;
  return std::make_unique<MpiWorld>(placement);
}

}  // namespace trainer
