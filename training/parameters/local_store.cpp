#include "parameters/local_store.h"

#include <algorithm>

namespace trainer {

LocalStore::LocalStore(Executor& executor, const ModelLayout& layout, DType dtype,
                       std::optional<DType> accumulator_dtype, uint64_t seed)
    : executor_(executor),
      adder_(executor, seed),
      fresh_(layout.units().size()),
      norms_(layout.units().size()) {
  Arena& arena = executor.arena();
  for (const Unit& unit : layout.units()) {
    owned_.push_back(
        {.unit = &unit,
         .range = {0, unit.size},
         .weights = arena.resident(unit.purpose(), unit.dtype.value_or(dtype), {unit.size})});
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

Tensor LocalStore::place_for_norm(size_t unit, const Range& range) {
  if (!accumulators_.empty()) return {};
  auto& [values, ranges] = norms_[unit];
  if (!values.given())
    values = executor_.arena().allocate(kF32, {std::ssize(owned_[unit].unit->parameters)});
  ranges.push_back(range);
  return values.select(0, std::ssize(ranges) - 1);
}

std::vector<Tensor> LocalStore::norm_terms(size_t unit, const Tensor& gradient) const {
  std::vector<Range> ranges = norms_[unit].ranges;
  if (ranges.empty()) return {gradient};
  std::vector<Tensor> terms{norms_[unit].values.slice(0, 0, std::ssize(ranges))};
  ranges.push_back({gradient.shape[0], gradient.shape[0]});
  std::ranges::sort(ranges, {}, &Range::begin);
  int64_t first = 0;
  for (const Range& range : ranges) {
    if (first < range.begin) terms.push_back(gradient.slice(0, first, range.begin - first));
    first = range.end;
  }
  return terms;
}

std::vector<Tensor> LocalStore::gradients() const {
  return accumulators_.empty() ? std::vector<Tensor>(fresh_.begin(), fresh_.end()) : accumulators_;
}

void LocalStore::end_step() {
  for (Buffer& gradient : fresh_) gradient.release();
  for (KnownNorms& known : norms_) known = {};
}

}  // namespace trainer
