#include "distributed/variables_for_nccl.h"

#include "common/text.h"
#include "distributed/variables.h"

namespace trainer {

void set_nccl_variables(const TeamOptions& options, const Assignment& assignment) {
  // NCCL then takes its buffers at once, before memory is planned, and not in the first step.
  default_variable("NCCL_RUNTIME_CONNECT", "0");
  // Or it would listen, with no authentication, on a network that the job has no use for.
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
