#include "parameters/sharded_store.h"

#include <utility>

#include "device/basic.h"

namespace trainer {
namespace {

std::vector<OwnedWeights> allocate_shards(Arena& arena, const ModelLayout& layout,
                                          const Partition& partition, DType dtype) {
  std::vector<OwnedWeights> owned;
  for (const Unit& unit : layout.units()) {
    owned.push_back({.unit = &unit,
                     .range = partition.owned(unit),
                     .weights = arena.resident(unit.purpose(), unit.dtype.value_or(dtype),
                                               {partition.shard_size(unit)})});
  }
  return owned;
}

std::vector<Tensor> weights_of(const std::vector<OwnedWeights>& owned) {
  std::vector<Tensor> weights;
  weights.reserve(owned.size());
  for (const OwnedWeights& shard : owned) weights.push_back(shard.weights);
  return weights;
}

}  // namespace

ShardedStore::ShardedStore(Executor& executor, Communicator& communicator,
                           const ModelLayout& layout, const ShardingSettings& settings)
    : executor_(executor),
      communicator_(communicator),
      partition_(settings.partition),
      reduce_dtype_(settings.reduce_dtype),
      owned_(allocate_shards(executor.arena(), layout, partition_, settings.dtype)),
      gatherer_(executor.arena(), communicator, weights_of(owned_), partition_.ranks,
                settings.weight_order, layout.most_units_in_a_group(), settings.keep_gathered),
      adder_(executor, settings.seed),
      reduced_(owned_.size()),
      whole_gradients_(owned_.size()) {
  if (!settings.accumulator_dtype) return;
  for (const OwnedWeights& shard : owned_) {
    accumulators_.emplace_back();
    if (!shard.unit->trained) continue;
    accumulators_.back() = executor.arena().resident("gradient sums", *settings.accumulator_dtype,
                                                     shard.weights.sizes());
  }
}

void ShardedStore::begin_micro_batch(int64_t step, int64_t micro_batch) {
  gatherer_.begin_micro_batch();
  adder_.begin_micro_batch(step, micro_batch);
}

Tensor ShardedStore::acquire_weights(size_t unit) {
  return gatherer_.acquire(unit).slice(0, 0, owned_[unit].unit->size);
}

Gradient ShardedStore::acquire_gradients(size_t unit) {
  const int64_t size = owned_[unit].unit->size;
  const int64_t padded_size = partition_.padded_size(*owned_[unit].unit);
  Buffer& whole = whole_gradients_[unit];
  whole = executor_.arena().allocate(reduce_dtype_, {padded_size});
  if (padded_size > size) fill(executor_, whole.slice(0, size, padded_size - size), 0);
  return {.tensor = whole.slice(0, 0, size), .accumulate = false};
}

void ShardedStore::release_gradients(size_t unit) {
  finish_reduction();
  const Tensor& whole = whole_gradients_[unit];
  const int64_t shard_size = owned_[unit].weights.shape[0];
  Tensor destination;
  Tensor term;
  if (accumulators_.empty()) {
    reduced_[unit] = executor_.arena().allocate(reduce_dtype_, {shard_size});
    destination = reduced_[unit];
  } else if (adder_.first() && accumulators_[unit].dtype == reduce_dtype_) {
    destination = accumulators_[unit];
  } else {
    destination = term = whole.slice(0, partition_.rank * shard_size, shard_size);
  }
  reduction_ = {unit, communicator_.reduce_scatter(whole, destination), term};
}

void ShardedStore::finish_reduction() {
  if (!reduction_) return;
  auto& [unit, ticket, term] = *reduction_;
  communicator_.await(std::move(ticket));
  if (term.given()) adder_.add(term, accumulators_[unit], owned_[unit].first_index());
  whole_gradients_[unit].release();
  reduction_.reset();
}

std::vector<Tensor> ShardedStore::gradients() const {
  return accumulators_.empty() ? std::vector<Tensor>(reduced_.begin(), reduced_.end())
                               : accumulators_;
}

void ShardedStore::end_step() {
  for (Buffer& gradient : reduced_) gradient.release();
}

}  // namespace trainer
