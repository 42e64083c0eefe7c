#include "distributed/collectives.h"

#include "distributed/backends.h"

namespace trainer {
namespace {

// Plays rank 0. Every part of a result is a copy of real values, so the step's numbers stay finite
// and the optimizer does its work, though they mean nothing.
class ProjectedCollectives final : public Collectives {
 public:
  void all_gather(const Tensor& shard, const Tensor& whole, Stream& stream) override {
    for (size_t offset = 0; offset < whole.bytes(); offset += shard.bytes()) {
      copy(static_cast<char*>(whole.data) + offset, shard.data, shard.bytes(), stream);
    }
  }
  void reduce_scatter(const Tensor& whole, const Tensor& shard, Stream& stream) override {
    for (size_t end = whole.bytes(); end > 0; end -= shard.bytes()) {
      copy(shard.data, static_cast<char*>(whole.data) + end - shard.bytes(), shard.bytes(), stream);
    }
  }
  void all_reduce(const Tensor& /*values*/, Stream& /*stream*/) override {}

 private:
  // A shard may be a part of its whole.
  static void copy(void* destination, const void* source, size_t bytes, Stream& stream) {
    if (destination != source) stream.copy(destination, source, bytes);
  }
};

}  // namespace

std::unique_ptr<Collectives> open_collectives(Team& team, stepfuse_backend backend) {
  return backend == STEPFUSE_BACKEND_CUDA ? open_nccl_collectives(team)
                                          : open_host_collectives(team);
}

std::unique_ptr<Collectives> projected_collectives() {
  return std::make_unique<ProjectedCollectives>();
}

}  // namespace trainer
