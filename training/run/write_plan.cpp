#include "run/write_plan.h"

#include <algorithm>

namespace trainer {
namespace {

// Nothing says yet how long a step takes. So many fill the disk as far as the default ever does.
constexpr int64_t kLikelyTimedSaves = 3;

}  // namespace

WritePlan write_plan(const Job& job) {
  const Options& options = job.options;
  const DType dtype = job.settings.dtype;
  const DType state = job.fitted.choices.state_dtype;
  const Shape parameters{ModelLayout(job.model.config).parameter_count()};
  const size_t weights = byte_count(dtype, parameters);
  const int state_tensors = state == kF32 && dtype != kF32 ? 3 : 2;
  WritePlan plan{.checkpoint_bytes = weights + state_tensors * byte_count(state, parameters),
                 .ranks = job.settings.ranks,
                 .kept = std::max<int64_t>(options.keep_checkpoints, 1)};

  const int64_t first = job.start().step;
  const int64_t last = options.last_step();
  if (last == options.schedule.steps) {
    plan.model_bytes = weights;
    for (const auto& file : job.export_files) plan.model_bytes += file.second.size();
  }
  if (last == first || (options.keep_checkpoints == 0 && plan.model_bytes > 0)) return plan;
  plan.saves = 1;
  if (options.keep_checkpoints == 0) return plan;
  if (options.save_every > 0)
    plan.saves += (last - 1) / options.save_every - first / options.save_every;
  if (options.save_minutes > 0)
    plan.saves = std::max(plan.saves, std::min<int64_t>(last - first, kLikelyTimedSaves));
  return plan;
}

}  // namespace trainer
