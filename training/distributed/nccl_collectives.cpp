#include <nccl.h>

#include <exception>

#include "common/error.h"
#include "common/shared_library.h"
#include "distributed/collectives.h"

namespace trainer {
namespace {

struct Nccl {
  SharedLibrary library{formatted("libnccl.so.{}", NCCL_MAJOR),
                        formatted("several GPU ranks need NCCL, such as PyPI's nvidia-nccl-cu{}",
                                  CUDART_VERSION / 1000)};
  decltype(::ncclAllGather)* ncclAllGather = TRAINER_IMPORT(library, ncclAllGather);
  decltype(::ncclAllReduce)* ncclAllReduce = TRAINER_IMPORT(library, ncclAllReduce);
  decltype(::ncclCommDestroy)* ncclCommDestroy = TRAINER_IMPORT(library, ncclCommDestroy);
  decltype(::ncclCommGetAsyncError)* ncclCommGetAsyncError =
      TRAINER_IMPORT(library, ncclCommGetAsyncError);
  decltype(::ncclCommInitRank)* ncclCommInitRank = TRAINER_IMPORT(library, ncclCommInitRank);
  decltype(::ncclGetErrorString)* ncclGetErrorString = TRAINER_IMPORT(library, ncclGetErrorString);
  decltype(::ncclGetLastError)* ncclGetLastError = TRAINER_IMPORT(library, ncclGetLastError);
  decltype(::ncclGetUniqueId)* ncclGetUniqueId = TRAINER_IMPORT(library, ncclGetUniqueId);
  decltype(::ncclReduceScatter)* ncclReduceScatter = TRAINER_IMPORT(library, ncclReduceScatter);
};

const Nccl& nccl() {
  static const Nccl instance;
  return instance;
}

std::string failure_text(ncclResult_t status, const char* action) {
  return formatted("NCCL failed to {}: {}. {}", action, nccl().ncclGetErrorString(status),
                   nccl().ncclGetLastError(nullptr));
}

void check_nccl(ncclResult_t status, const char* action) {
  if (status != ncclSuccess) throw Error(failure_text(status, action));
}

// A network fault fails no call: the collective simply never ends.
std::optional<std::string> network_fault(ncclComm_t communicator) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t status = nccl().ncclCommGetAsyncError(communicator, &state);
  if (status != ncclSuccess) return failure_text(status, "report its state");
  if (state == ncclSuccess || state == ncclInProgress) return std::nullopt;
  return failure_text(state, "finish a collective");
}

ncclDataType_t type_of(const Tensor& tensor) {
  return tensor.dtype == kBF16 ? ncclBfloat16 : ncclFloat32;
}

size_t count_of(const Tensor& tensor) { return element_count(tensor.sizes()); }

cudaStream_t handle_of(const Stream& stream) { return static_cast<cudaStream_t>(stream.handle()); }

// NCCL may report nothing when a rank is lost, so its waits are left to the team's deadlines.
class NcclCollectives final : public Collectives {
 public:
  explicit NcclCollectives(Team& team) : team_(team) {
    const Placement& placement = team.placement();
    team.begin("starting NCCL");
    ncclUniqueId id{};
    if (placement.rank == 0) check_nccl(nccl().ncclGetUniqueId(&id), "make the job's id");
    team.exchange({id.internal, sizeof id.internal})[0].copy(id.internal, sizeof id.internal);
    check_nccl(nccl().ncclCommInitRank(&communicator_, placement.ranks, id, placement.rank),
               "connect the ranks");
    team.set_health_check([this] { return network_fault(communicator_); });
  }

  ~NcclCollectives() override {
    team_.set_health_check(nullptr);
    // After a fault this would wait for ranks that are not coming. The process is about to exit.
    if (std::uncaught_exceptions() == 0) nccl().ncclCommDestroy(communicator_);
  }

  void all_gather(const Tensor& shard, const Tensor& whole, Stream& stream) override {
    check_nccl(nccl().ncclAllGather(shard.data, whole.data, shard.bytes(), ncclInt8, communicator_,
                                    handle_of(stream)),
               "all-gather");
  }
  void reduce_scatter(const Tensor& whole, const Tensor& shard, Stream& stream) override {
    check_nccl(nccl().ncclReduceScatter(whole.data, shard.data, count_of(shard), type_of(shard),
                                        ncclSum, communicator_, handle_of(stream)),
               "reduce-scatter");
  }
  void all_reduce(const Tensor& values, Stream& stream) override {
    check_nccl(nccl().ncclAllReduce(values.data, values.data, count_of(values), ncclFloat32,
                                    ncclSum, communicator_, handle_of(stream)),
               "all-reduce");
  }

 private:
  Team& team_;
  ncclComm_t communicator_ = nullptr;
};

}  // namespace

std::unique_ptr<Collectives> open_nccl_collectives(Team& team) {
  return std::make_unique<NcclCollectives>(team);
}

}  // namespace trainer
