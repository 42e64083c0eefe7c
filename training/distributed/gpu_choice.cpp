#include "distributed/gpu_choice.h"

#include <unistd.h>

#include "common/error.h"
#include "distributed/environment.h"

namespace trainer {

// A control group's device rules apply to access() too.
int allowed_gpus() {
  constexpr int kGpuMinorNumbers = 254;
  int count = 0;
  for (int minor = 0; minor < kGpuMinorNumbers; ++minor) {
    if (access(formatted("/dev/nvidia{}", minor).c_str(), R_OK | W_OK) == 0) ++count;
  }
  return count;
}

int choose_gpu(const TeamOptions& options, const Placement& place, const GpuView& view) {
  if (options.share_gpu) return 0;
  // NCCL then fails, or goes round NVLink, since it cannot map a neighbour's memory.
  const bool fenced_in = view.allowed > 0 && view.allowed < place.local_ranks;
  if (fenced_in && variable("SLURM_JOB_ID") && variable("NCCL_P2P_DISABLE") != "1") {
    fail(
        "Slurm lets this rank open {} of its node's GPUs, but NCCL needs those of all {} ranks "
        "there; use --gpus-per-node {} in place of --gpus-per-task or --gpu-bind, or give srun "
        "--gres-flags=allow-task-sharing",
        view.allowed, place.local_ranks, place.local_ranks);
  }
  // A scheduler may show each rank only its own GPU.
  if (view.visible == 1 && !options.ranks && variable("CUDA_VISIBLE_DEVICES")) return 0;
  if (place.local_rank >= view.visible) {
    fail(
        "local rank {} has no GPU of its own, of the {} visible; start fewer ranks, or pass "
        "--share-gpu",
        place.local_rank, view.visible);
  }
  return place.local_rank;
}

}  // namespace trainer
