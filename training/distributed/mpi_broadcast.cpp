// MPI has two binary interfaces, Open MPI's and MPICH's. For these few calls they differ only in
// their handles, so the trainer serves both and needs neither's headers.
#include "common/shared_library.h"
#include "distributed/rendezvous.h"

namespace trainer {
namespace {

constexpr int kAddressBytes = 320;
constexpr int kThreadFunneled = 1;
constexpr const char* kOpenMpiLibrary = "libmpi.so.40";
constexpr int kMpichCommWorld = 0x44000000;
constexpr int kMpichByte = 0x4c00010d;
constexpr const char* kRemedy =
    "add the launcher's MPI library to LD_LIBRARY_PATH, or pass --rendezvous HOST:PORT";

// By default MPI ends the process at an error, with its own message, so no status is checked.
template <class Handle>
void broadcast(const SharedLibrary& mpi, Handle world, Handle byte_type, const Placement& placement,
               char* bytes) {
  int thread_support = 0;
  int rank = 0;
  int ranks = 0;
  mpi.find<int(int*, char***, int, int*)>("MPI_Init_thread")(nullptr, nullptr, kThreadFunneled,
                                                             &thread_support);
  mpi.find<int(Handle, int*)>("MPI_Comm_rank")(world, &rank);
  mpi.find<int(Handle, int*)>("MPI_Comm_size")(world, &ranks);
  if (rank != placement.rank || ranks != placement.ranks) {
    fail("the launcher made this rank {} of {}, but MPI made it rank {} of {}; {}", placement.rank,
         placement.ranks, rank, ranks, kRemedy);
  }
  mpi.find<int(void*, int, Handle, int, Handle)>("MPI_Bcast")(bytes, kAddressBytes, byte_type, 0,
                                                              world);
  mpi.find<int()>("MPI_Finalize")();
}

}  // namespace

std::string mpi_broadcast(const Assignment& assignment, std::string address) {
  address.resize(kAddressBytes);
  const auto loads = [](const char* name) { return dlopen(name, RTLD_NOW) != nullptr; };
  if (assignment.mpi == Mpi::kOpenMpi ||
      (assignment.mpi == Mpi::kEither && loads(kOpenMpiLibrary))) {
    const SharedLibrary mpi(kOpenMpiLibrary, kRemedy);
    broadcast(mpi, mpi.find<void>("ompi_mpi_comm_world"), mpi.find<void>("ompi_mpi_byte"),
              assignment.placement, address.data());
  } else {
    // Debian renames MPICH's library.
    const bool renamed = !loads("libmpi.so.12") && loads("libmpich.so.12");
    const SharedLibrary mpi(renamed ? "libmpich.so.12" : "libmpi.so.12", kRemedy);
    broadcast(mpi, kMpichCommWorld, kMpichByte, assignment.placement, address.data());
  }
  return address.substr(0, address.find('\0'));
}

}  // namespace trainer
