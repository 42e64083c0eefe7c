// Collectives over dense tensors on the device. Each is queued on a stream, as an operator is, and
// every rank must queue the same ones in the same order.
#pragma once

#include <memory>

#include "common/immovable.h"
#include "common/tensor.h"
#include "device/device.h"
#include "distributed/team.h"

namespace trainer {

class Collectives : Immovable {
 public:
  virtual ~Collectives() = default;

  // `whole` has the ranks' shards end to end. Both are F32 or BF16.
  virtual void all_gather(const Tensor& shard, const Tensor& whole, Stream& stream) = 0;
  virtual void reduce_scatter(const Tensor& whole, const Tensor& shard, Stream& stream) = 0;
  // Sums F32 values in place, leaving the same bits on every rank.
  virtual void all_reduce(const Tensor& values, Stream& stream) = 0;
};

// NCCL for GPU ranks, and the team's connections for CPU ranks. The team has several ranks.
std::unique_ptr<Collectives> open_collectives(Team& team, stepfuse_backend backend);
// On this thread's current GPU.
std::unique_ptr<Collectives> open_nccl_collectives(Team& team);

// For one rank's share of a job that is not there: local copies of the same sizes stand in.
std::unique_ptr<Collectives> projected_collectives();

}  // namespace trainer
