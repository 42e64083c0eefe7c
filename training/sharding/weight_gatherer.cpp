#include "sharding/weight_gatherer.h"

#include <algorithm>
#include <span>
#include <stdexcept>
#include <utility>

namespace trainer {
namespace {

// A unit that is among this many next uses is not worth letting go: the last block is needed again
// right after the head and a tied table.
constexpr size_t kUsesThatAreSoon = 3;

}  // namespace

WeightGatherer::WeightGatherer(Arena& arena, Communicator& communicator, std::vector<Tensor> shards,
                               int ranks, std::vector<size_t> order, bool keep)
    : arena_(arena),
      communicator_(communicator),
      shards_(std::move(shards)),
      ranks_(ranks),
      order_(std::move(order)),
      keep_(keep),
      gathered_(shards_.size()) {}

Tensor WeightGatherer::acquire(size_t unit) {
  if (order_.at(next_use_++) != unit) throw std::logic_error("a unit is acquired out of order");
  prefetch(unit);
  if (next_use_ < order_.size()) prefetch(order_[next_use_]);
  communicator_.await(std::move(gathered_[unit].ticket));
  return gathered_[unit].whole;
}

void WeightGatherer::release(size_t unit) {
  auto uses = std::span(order_).subspan(next_use_);
  if (!keep_) uses = uses.first(std::min(uses.size(), kUsesThatAreSoon));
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
