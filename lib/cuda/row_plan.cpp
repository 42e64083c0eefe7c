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
    if (packets_ <= kWarp * wanted_slots()) return narrow(staged);
    if (problem_.pattern == RowPattern::kMap) {
      const int threads = knob("K_THREADS", 256);
      return wide(ceil_div(packets_, threads * wanted_slots()), threads, false);
    }
    if (staged) {
      const int64_t blocks = staged_blocks();
      const bool alone = ceil_div(packets_, blocks) * slot_packets() * kPacketBytes > (100 << 10);
      const RowPlan plan = wide(blocks, knob("K_THREADS", alone ? 1024 : 512), true);
      if (fits(plan)) return plan;
    }
    return wide(spread(cluster_for(knob("K_STREAM_KB", 512) * 64, kPortableClusterBlocks)),
                knob("K_THREADS", staged ? 512 : 256), false);
  }

 private:
  int wanted_slots() const { return knob("K_SLOTS", problem_.wanted_slots); }

  int slot_packets() const { return problem_.inputs + problem_.column_sums * lanes_ / 4; }

  bool fits(const RowPlan& plan) const {
    return plan.shared_bytes() <= device_.max_shared_bytes - kRowStaticSharedBytes;
  }

  RowPlan with_threads(int block, int team, int64_t row_blocks, bool staged) const {
    RowPlan plan{.block_threads = block,
                 .team_threads = team,
                 .gang_threads = std::min(team, kWarp),
                 .rows_per_block = block / team,
                 .row_blocks = static_cast<int>(row_blocks),
                 .slots = static_cast<int>(ceil_div(packets_, team * row_blocks)),
                 .staged = staged};
    if (!staged) return plan;
    plan.input_cells = block + (problem_.aligned ? 0 : block / plan.gang_threads);
    plan.sums_offset = problem_.inputs * plan.input_cells;
    plan.slot_cells = plan.sums_offset + problem_.column_sums * lanes_ / 4 * block;
    return plan;
  }

  RowPlan narrow(bool staged) const {
    const int64_t coalesced =
        knob("K_TEAM", problem_.aligned ? (problem_.column_sums > 0 ? 8 : 2) : 16);
    const int64_t least =
        std::max<int64_t>(std::min(power_of_two_from(packets_), coalesced), problem_.least_team);
    const auto team =
        static_cast<int>(std::max(power_of_two_from(ceil_div(packets_, wanted_slots())), least));
    int block = knob("K_BLOCK", problem_.column_sums > 0 ? 256 : (wanted_slots() > 8 ? 64 : 128));
    while (block > kWarp && !fits(with_threads(block, team, 1, staged))) block /= 2;
    return with_threads(block, team, 1, staged);
  }

  RowPlan wide(int64_t row_blocks, int most_threads, bool staged) const {
    const int64_t block_packets = ceil_div(packets_, row_blocks);
    const int64_t slots = std::max<int64_t>(wanted_slots(), ceil_div(block_packets, most_threads));
    const auto threads = static_cast<int>(round_up(ceil_div(block_packets, slots), kWarp));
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
        std::max(cluster_for(knob("K_KB", problem_.column_sums > 0 ? 112 : 64) * 1024 / slot_bytes,
                             kPortableClusterBlocks),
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

int64_t looping_groups(const RowPlan& plan, int64_t rows, int64_t most,
                       const DeviceLimits& device) {
  const int64_t fills_device =
      ceil_div(knob("K_FILL", 2) * device.multiprocessors, plan.row_blocks);
  const int64_t limit = std::min(
      {most, std::max(rows / knob("K_ROWS", 16), fills_device), int64_t{knob("K_GROUPS", 9999)}});
  // As few as finish in the same number of rounds, so that the last round is a full one.
  const int64_t needed = ceil_div(rows, plan.rows_per_block);
  return ceil_div(needed, ceil_div(needed, limit));
}

}  // namespace stepfuse::cuda
