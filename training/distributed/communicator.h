// Runs collectives on a stream of their own, beside the compute stream. Events alone order the two.
#pragma once

#include <memory>
#include <vector>

#include "device/executor.h"
#include "distributed/collectives.h"

namespace trainer {

// What a rank reaches the others with.
struct Interconnect {
  Device& device;
  Stream& stream;  // not the executor's
  Collectives& collectives;
};

// A collective starts after all that the compute stream has been given so far. Its tensors must be
// left alone, and their buffers held, until it has been awaited.
class Communicator : Immovable {
 public:
  // Stands for a collective that has not been awaited.
  using Ticket = std::unique_ptr<Event>;

  // Without an interconnect it is dry. A `delayed` one stalls its stream before each collective.
  Communicator(Executor& executor, const Interconnect* interconnect, bool delayed);

  [[nodiscard]] Ticket all_gather(const Tensor& shard, const Tensor& whole);
  [[nodiscard]] Ticket reduce_scatter(const Tensor& whole, const Tensor& shard);
  [[nodiscard]] Ticket all_reduce(const Tensor& values);
  // Holds the compute stream's later work, not the host, until the collective is done.
  void await(Ticket ticket);

 private:
  Ticket start(const std::function<void(Collectives&, Stream&)>& collective);

  Executor& executor_;
  const Interconnect* interconnect_;
  bool delayed_;
  std::vector<Ticket> spare_events_;
};

}  // namespace trainer
