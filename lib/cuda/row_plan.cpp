#include "cuda/row_plan.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "core/arithmetic.h"

namespace stepfuse::cuda {
int knob(const char* name, int fallback) {  // KNOB
  const char* text = std::getenv(name);
  return text != nullptr && *text != 0 ? std::atoi(text) : fallback;
}
namespace {

constexpr int kWarp = 32;
constexpr int kPacketBytes = 16;
constexpr int kPortableClusterBlocks = 8;

int64_t power_of_two_from(int64_t value) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(value)));
}

class Planner {
 public:
  Planner(const RowProblem& problem, const DeviceLimits& device)
      : problem_(problem),
        device_(device),
        lanes_(kPacketBytes / problem.element_bytes),
        packets_(std::max<int64_t>(ceil_div(problem.width, lanes_), 1)) {}

  RowPlan plan() const {
    const bool staged = problem_.pattern == RowPattern::kMultiPass;
    if (packets_ <= kWarp * knob("K_NARROW", wanted_slots())) return narrow(staged);
    if (problem_.pattern == RowPattern::kMap) {
      const int threads = knob("K_THREADS", 256);
      return wide(ceil_div(packets_, threads * wanted_slots()), threads, false);
    }
    if (staged) {
      const int64_t blocks = staged_blocks();
      const bool alone = ceil_div(packets_, blocks) * slot_packets() * kPacketBytes > (100 << 10);
      const RowPlan plan = wide(blocks, knob("K_THREADS", alone ? 1024 : 512), true);
      if (plan.shared_bytes() <= device_.max_shared_bytes - kRowStaticSharedBytes) return plan;
    }
    return wide(spread(cluster_for(knob("K_STREAM_KB", 256) * 64, kPortableClusterBlocks)),
                knob("K_THREADS", 512), false);
  }

 private:
  int wanted_slots() const {
    if (problem_.pattern == RowPattern::kReduce) return knob("K_SLOTS", 8);
    if (problem_.pattern == RowPattern::kMap) return knob("K_SLOTS", problem_.inputs == 1 ? 4 : 2);
    return knob("K_SLOTS", 4);
  }

  int slot_packets() const { return problem_.inputs + problem_.column_sums * lanes_ / 4; }

  RowPlan with_threads(int64_t block, int64_t team, int64_t row_blocks, bool staged) const {
    return {.block_threads = static_cast<int>(block),
            .team_threads = static_cast<int>(team),
            .row_blocks = static_cast<int>(row_blocks),
            .slots = static_cast<int>(ceil_div(packets_, team * row_blocks)),
            .staged = staged,
            .slot_packets = staged ? slot_packets() : 0};
  }

  RowPlan narrow(bool staged) const {
    const int64_t least_team = problem_.aligned ? knob("K_TEAM", 4) : kWarp;
    const int64_t team =
        std::clamp<int64_t>(power_of_two_from(ceil_div(packets_, wanted_slots())),
                            std::min(power_of_two_from(packets_), least_team), kWarp);
    return with_threads(knob("K_BLOCK", problem_.column_sums > 0 ? 256 : 128),
                        std::max<int64_t>(team, problem_.least_team), 1, staged);
  }

  RowPlan wide(int64_t row_blocks, int most_threads, bool staged) const {
    const int64_t block_packets = ceil_div(packets_, row_blocks);
    const int64_t slots = std::max<int64_t>(wanted_slots(), ceil_div(block_packets, most_threads));
    const int64_t threads = round_up(ceil_div(block_packets, slots), kWarp);
    return with_threads(threads, threads, row_blocks, staged);
  }

  // The smallest cluster, up to `most`, that leaves each block at most `block_packets` of the row.
  int64_t cluster_for(int64_t block_packets, int most) const {
    return std::min<int64_t>(
        {power_of_two_from(ceil_div(packets_, block_packets)), most, device_.max_cluster_blocks});
  }

  // Widens a cluster while rows are too few to occupy the device.
  int64_t spread(int64_t blocks) const {
    const int64_t most = cluster_for(1024, kPortableClusterBlocks);
    while (2 * blocks <= most && problem_.rows * blocks < 2 * device_.multiprocessors) blocks *= 2;
    return blocks;
  }

  int64_t staged_blocks() const {
    const int slot_bytes = slot_packets() * kPacketBytes;
    return spread(
        std::max(cluster_for(knob("K_KB", 64) * 1024 / slot_bytes, kPortableClusterBlocks),
                 cluster_for(knob("K_BIG_KB", 100) * 1024 / slot_bytes, kMaxClusterBlocks)));
  }

  const RowProblem& problem_;
  const DeviceLimits& device_;
  int lanes_;
  int64_t packets_;  // in a row
};

}  // namespace

RowPlan plan_rows(const RowProblem& problem, const DeviceLimits& device) {
  return Planner(problem, device).plan();
}

}  // namespace stepfuse::cuda
