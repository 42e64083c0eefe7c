#include "parameters/local_store.h"

namespace trainer {

LocalStore::LocalStore(Executor& executor, const ModelLayout& layout, DType dtype,
                       std::optional<DType> accumulator_dtype, uint64_t seed)
    : executor_(executor), adder_(executor, seed), fresh_(layout.units().size()) {
  Arena& arena = executor.arena();
  for (const Unit& unit : layout.units()) {
    owned_.push_back({.unit = &unit,
                      .range = {0, unit.size},
                      .weights = arena.resident("weights", dtype, {unit.size})});
    if (accumulator_dtype) {
      accumulators_.push_back(unit.trained
                                  ? arena.resident("gradient sums", *accumulator_dtype, {unit.size})
                                  : Tensor());
    }
  }
}

Gradient LocalStore::acquire_gradients(size_t unit) {
  // Operators round to nearest, which would drop small terms from a bf16 sum.
  if (!accumulators_.empty() && (adder_.first() || accumulators_[unit].dtype == kF32)) {
    return {.tensor = accumulators_[unit], .accumulate = !adder_.first()};
  }
  fresh_[unit] = executor_.arena().allocate_like(owned_[unit].weights);
  return {.tensor = fresh_[unit], .accumulate = false};
}

void LocalStore::release_gradients(size_t unit) {
  if (accumulators_.empty() || !fresh_[unit].given()) return;
  adder_.add(fresh_[unit], accumulators_[unit], owned_[unit].first_index());
  fresh_[unit].release();
}

std::vector<Tensor> LocalStore::gradients() const {
  return accumulators_.empty() ? std::vector<Tensor>(fresh_.begin(), fresh_.end()) : accumulators_;
}

void LocalStore::end_step() {
  for (Buffer& gradient : fresh_) gradient.release();
}

}  // namespace trainer
