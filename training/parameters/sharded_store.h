#pragma once

#include <optional>
#include <vector>

#include "parameters/gradient_adder.h"
#include "parameters/parameter_store.h"
#include "parameters/partition.h"
#include "parameters/weight_gatherer.h"

namespace trainer {

struct ShardingSettings {
  Partition partition;
  DType dtype = kF32;
  DType reduce_dtype = kF32;
  std::optional<DType> accumulator_dtype{};  // as LocalStore takes it
  std::vector<size_t> weight_order{};        // as WeightGatherer takes it
  bool keep_gathered = false;
  uint64_t seed = 0;
};

// Holds one rank's shard of every unit. A unit's whole gradient is written straight in the dtype of
// the reduction, and is reduced while the model works on the next unit.
class ShardedStore final : public ParameterStore {
 public:
  ShardedStore(Executor& executor, Communicator& communicator, const ModelLayout& layout,
               const ShardingSettings& settings);

  Tensor acquire_weights(size_t unit) override;
  void release_weights(size_t unit) override { gatherer_.release(unit); }
  Gradient acquire_gradients(size_t unit) override;
  void release_gradients(size_t unit) override;

  [[nodiscard]] std::vector<OwnedWeights> owned() const override { return owned_; }
  void begin_micro_batch(int64_t step, int64_t micro_batch) override;
  void end_micro_batch() override { finish_reduction(); }
  void begin_forward_only() override { gatherer_.begin_through(owned_.size() - 1); }
  // Their padding is zero.
  [[nodiscard]] std::vector<Tensor> gradients() const override;
  void end_step() override;

 private:
  struct Reduction {
    size_t unit = 0;
    Communicator::Ticket ticket;
    Tensor term;  // where the result lands, if it must then be added to the unit's sum
  };

  void finish_reduction();

  Executor& executor_;
  Communicator& communicator_;
  Partition partition_;
  DType reduce_dtype_;
  std::vector<OwnedWeights> owned_;
  WeightGatherer gatherer_;
  GradientAdder adder_;
  std::vector<Tensor> accumulators_;  // empty with one micro-batch a step
  std::vector<Buffer> reduced_;       // which then take their place
  std::vector<Buffer> whole_gradients_;
  std::optional<Reduction> reduction_;  // the one in flight
};

}  // namespace trainer
