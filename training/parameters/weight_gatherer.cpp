#include "parameters/weight_gatherer.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace trainer {

WeightGatherer::WeightGatherer(Arena& arena, Communicator& communicator, std::vector<Tensor> shards,
                               int ranks, std::vector<size_t> order, size_t ahead, bool keep)
    : arena_(arena),
      communicator_(communicator),
      shards_(std::move(shards)),
      ranks_(ranks),
      order_(std::move(order)),
      ahead_(ahead),
      keep_(keep),
      gathered_(shards_.size()) {}

void WeightGatherer::begin_through(size_t last_unit) {
  uses_ = {order_.begin(), std::find(order_.begin(), order_.end(), last_unit) + 1};
}

Tensor WeightGatherer::acquire(size_t unit) {
  if (uses_.empty() || uses_.front() != unit)
    throw std::logic_error("a unit is acquired out of order");
  uses_ = uses_.subspan(1);
  prefetch(unit);
  for (const size_t next : uses_.first(std::min(uses_.size(), ahead_))) prefetch(next);
  communicator_.await(std::move(gathered_[unit].ticket));
  return gathered_[unit].whole;
}

void WeightGatherer::release(size_t unit) {
  // The last block is not worth letting go: it is needed again after the head and a tied table.
  const size_t soon = 2 + ahead_;
  const auto uses = keep_ ? uses_ : uses_.first(std::min(uses_.size(), soon));
  if (std::find(uses.begin(), uses.end(), unit) == uses.end()) gathered_[unit].whole.release();
}

void WeightGatherer::prefetch(size_t unit) {
  Gathered& gathered = gathered_[unit];
  if (gathered.whole.given()) return;
  const Tensor& shard = shards_[unit];
  gathered.whole = arena_.allocate(shard.dtype, {ranks_ * shard.shape[0]});
  gathered.ticket = communicator_.all_gather(shard, gathered.whole);
}

}  // namespace trainer
