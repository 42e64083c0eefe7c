#include "optimizer/local_store.h"

#include "common/hash.h"

namespace trainer {

LocalStore::LocalStore(Executor& executor, const ModelLayout& layout, DType dtype,
                       std::optional<DType> accumulator_dtype, uint64_t seed)
    : executor_(executor),
      seed_(seed_for(Randomness::kGradientRounding, seed)),
      fresh_(layout.units().size()) {
  Arena& arena = executor.arena();
  for (const Unit& unit : layout.units()) {
    owned_.push_back({.weights = arena.resident("weights", dtype, {unit.size}),
                      .decayed_size = unit.matrix_size,
                      .first_index = unit.first_index});
    if (accumulator_dtype) {
      accumulators_.push_back(arena.resident("gradient sums", *accumulator_dtype, {unit.size}));
    }
  }
}

void LocalStore::begin_micro_batch(int64_t step, int64_t micro_batch) {
  adding_ = micro_batch > 0;
  rounding_seed_ = keyed_hash(keyed_hash(seed_, step), micro_batch);
}

GradientPlace LocalStore::acquire_gradients(size_t unit) {
  // Operators round to nearest, which would drop small terms from a bf16 sum.
  if (!accumulators_.empty() && (!adding_ || accumulators_[unit].dtype == kF32)) {
    return {.flat = accumulators_[unit], .accumulate = adding_};
  }
  fresh_[unit] = executor_.arena().allocate_like(owned_[unit].weights);
  return {.flat = fresh_[unit], .accumulate = false};
}

void LocalStore::release_gradients(size_t unit) {
  if (accumulators_.empty() || !fresh_[unit].given()) return;
  auto args = default_args<stepfuse_scale_add_args>();
  args.x = fresh_[unit];
  args.out = args.y = accumulators_[unit];
  args.stochastic_rounding = 1;
  args.seed = rounding_seed_;
  args.first_index = owned_[unit].first_index;
  executor_.run(args);
  fresh_[unit].release();
}

std::vector<Tensor> LocalStore::gradients() const {
  return accumulators_.empty() ? std::vector<Tensor>(fresh_.begin(), fresh_.end()) : accumulators_;
}

void LocalStore::end_step() {
  for (Buffer& gradient : fresh_) gradient.release();
}

}  // namespace trainer
