#include "run/target.h"

#include <algorithm>

#include "distributed/gpu_choice.h"

namespace trainer {
namespace {

// How many ranks share this rank's memory.
size_t sharing_ranks(const Options& options, const Placement& place) {
  if (options.team.on_gpu && !options.team.share_gpu) return 1;
  return options.dry_run ? options.team.ranks.value_or(place.local_ranks) : place.local_ranks;
}

}  // namespace

bool wants_gpu(const Options& options) {
  return options.backend ? options.backend == STEPFUSE_BACKEND_CUDA : !why_no_gpu();
}

Target open_target(const Options& options, const Placement& place) {
  if (options.backend == STEPFUSE_BACKEND_CPU) return {open_cpu(), "CPU"};
  const std::optional<std::string> obstacle = why_no_gpu();
  if (!obstacle) {
    Target gpu{open_gpu(choose_gpu(options.team, place, {gpu_count(), allowed_gpus()})), ""};
    gpu.description = gpu.device->name();
    options.precision->check_gpu(*gpu.device);
    return gpu;
  }
  if (!options.backend) {
    return {open_cpu(), formatted("CPU (no usable GPU: {})", *obstacle)};
  }
  if (!options.dry_run) fail("--device cuda: no usable GPU: {}", *obstacle);
  return {nullptr, formatted("a GPU that is not here ({})", *obstacle)};
}

MemoryLimits agree_on_limits(const Options& options, const Target& target, Team& team) {
  MemoryLimits limits = options.memory;
  // No rank reads what is free until all have opened their devices, and none allocates until all
  // have read it.
  team.exchange("");
  // A dry run takes --memory-budget at its word, so that it can plan for a larger device.
  const bool hypothetical = options.dry_run && limits.budget_bytes != MemoryLimits().budget_bytes;
  if (target.device && !hypothetical) {
    const size_t share =
        target.device->available_bytes() / sharing_ranks(options, team.placement());
    limits.budget_bytes = std::min(limits.budget_bytes, share);
  }
  for (const std::string& budget : team.exchange(std::to_string(limits.budget_bytes))) {
    limits.budget_bytes = std::min<size_t>(limits.budget_bytes, std::stoull(budget));
  }
  return limits;
}

}  // namespace trainer
