#pragma once

#include <span>
#include <vector>

#include "distributed/communicator.h"

namespace trainer {

// Makes units whole from the ranks' shards, each while those before it are in use.
class WeightGatherer : Immovable {
 public:
  // `order` lists the units as a micro-batch acquires them, and `ahead` of them are fetched early.
  // With `keep`, a unit stays whole from its first use in a micro-batch to its last.
  WeightGatherer(Arena& arena, Communicator& communicator, std::vector<Tensor> shards, int ranks,
                 std::vector<size_t> order, size_t ahead, bool keep);

  void begin_micro_batch() { uses_ = order_; }
  // For a pass that ends with its first use of this unit.
  void begin_through(size_t last_unit);
  // The result is padded.
  Tensor acquire(size_t unit);
  void release(size_t unit);

 private:
  struct Gathered {
    Buffer whole;
    Communicator::Ticket ticket;
  };

  void prefetch(size_t unit);

  Arena& arena_;
  Communicator& communicator_;
  std::vector<Tensor> shards_;
  int ranks_;
  std::vector<size_t> order_;
  size_t ahead_;
  bool keep_;
  std::vector<Gathered> gathered_;
  std::span<const size_t> uses_;  // that are still to come
};

}  // namespace trainer
