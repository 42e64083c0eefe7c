#pragma once

#include <vector>

#include "sharding/communicator.h"

namespace trainer {

// Makes units whole from the ranks' shards, each while the one before it is in use.
class WeightGatherer : Immovable {
 public:
  // `order` lists the units as a micro-batch acquires them. With `keep`, a unit stays whole from
  // its first use in a micro-batch to its last.
  WeightGatherer(Arena& arena, Communicator& communicator, std::vector<Tensor> shards, int ranks,
                 std::vector<size_t> order, bool keep);

  void begin_micro_batch() { next_use_ = 0; }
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
  bool keep_;
  std::vector<Gathered> gathered_;
  size_t next_use_ = 0;
};

}  // namespace trainer
