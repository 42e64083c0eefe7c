// The trained parameters as an export, in a dtype that need not be the run's.
#pragma once

#include <vector>

#include "checkpoint/export_folder.h"
#include "device/executor.h"
#include "parameters/state_shard.h"
#include "planner/plan.h"

namespace trainer {

// Copies weights into an export's dtype. `first` is the index of the first among all its weights.
void round_for_export(Executor& executor, const Tensor& weights, const Tensor& out, uint64_t seed,
                      int64_t first);

class Exporter {
 public:
  // Adds its pass to a step's plan, with pieces that fit where the activations were.
  Exporter(stepfuse_backend backend, DType dtype, uint64_t seed, MemoryPlan& plan);

  // Each rank gives its own shards.
  [[nodiscard]] Export trained_export(const ModelExtras& files, Executor& executor,
                                      const ModelLayout& layout,
                                      const std::vector<StateShard>& state, int64_t step) const;

 private:
  void convert(Executor& executor, const Tensor& weights, int64_t first,
               const Export::Sink& sink) const;

  DType dtype_;
  uint64_t seed_;
  int64_t piece_elements_;
};

}  // namespace trainer
