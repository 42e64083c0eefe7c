// The constants come from sweeps over each of them on an H100, at the widths of bench/cases.cpp.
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
constexpr int kKiB = 1024;
// Larger clusters leave some multiprocessors unused, so they are for rows that need them.
constexpr int kUsualClusterBlocks = 8;
// A block of more shared memory than this has its multiprocessor to itself.
constexpr int kHalfOfSharedBytes = 112 * kKiB;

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
    if (problem_.pattern == RowPattern::kMultiPass) {
      const RowPlan plan = problem_.column_sums > 0 ? looping() : staged();
      // The fewer rows in flight, the more of a second pass the L2 cache serves.
      return fits(plan) ? plan : across_blocks(widest_cluster(kUsualClusterBlocks), 512, 0);
    }
    if (fits_warp(wanted_slots())) return with_threads(128, lanes_for(wanted_slots()), 1, 0);
    if (problem_.pattern == RowPattern::kMap) {
      return across_blocks(ceil_div(packets_, 256 * wanted_slots()), 256, 0);
    }
    return across_blocks(spread(cluster_for(512 * kKiB / kPacketBytes)), 256, 0);
  }

 private:
  int wanted_slots() const { return knob("K_SLOTS", problem_.wanted_slots); }
  int held_slots() const { return kHeldColumns / lanes_; }
  bool fits_warp(int slots) const { return packets_ <= kWarp * slots; }

  bool fits(const RowPlan& plan) const {
    return plan.shared_bytes() <= device_.max_shared_bytes - kRowStaticSharedBytes &&
           (problem_.column_sums == 0 || plan.slots <= held_slots());
  }

  RowPlan with_threads(int block, int team, int64_t row_blocks, int stages) const {
    RowPlan plan{.block_threads = block,
                 .team_threads = team,
                 .gang_threads = std::min(team, kWarp),
                 .rows_per_block = block / team,
                 .row_blocks = static_cast<int>(row_blocks),
                 .slots = static_cast<int>(ceil_div(packets_, team * row_blocks)),
                 .stages = stages};
    if (stages == 0) return plan;
    plan.input_cells = block + (problem_.aligned ? 0 : block / plan.gang_threads);
    plan.stage_cells = problem_.inputs * plan.input_cells;
    // Half of the block's column sums pass through the same memory at the end.
    plan.slot_cells =
        std::max(stages * plan.stage_cells, problem_.column_sums * lanes_ * block / 8);
    return plan;
  }

  // A team within a warp. Too few lanes would read small pieces of many cache lines at once.
  int lanes_for(int slots) const {
    const bool staged = problem_.pattern == RowPattern::kMultiPass;
    const int64_t contiguous = knob("K_TEAM", (staged ? 4 : 8) * (problem_.aligned ? 1 : 2));
    return static_cast<int>(std::max<int64_t>({power_of_two_from(ceil_div(packets_, slots)),
                                               std::min(power_of_two_from(packets_), contiguous),
                                               problem_.least_team}));
  }

  // A team of whole warps, with at least `slots` for each thread.
  int warps_for(int64_t row_blocks, int slots, int most_threads) const {
    const int64_t block_packets = ceil_div(packets_, row_blocks);
    const int64_t taken = std::max<int64_t>(slots, ceil_div(block_packets, most_threads));
    return static_cast<int>(round_up(ceil_div(block_packets, taken), kWarp));
  }

  RowPlan across_blocks(int64_t row_blocks, int most_threads, int stages) const {
    // Clusters and unaligned rows cost each thread more to set up, so they get fewer threads.
    const bool costly = stages > 0 && (row_blocks > 1 || !problem_.aligned);
    const int slots =
        std::max(wanted_slots(), costly ? knob("K_COSTLY", 16 / lanes_ < 4 ? 8 : 4) : 0);
    const int threads = warps_for(row_blocks, slots, most_threads);
    return with_threads(threads, threads, row_blocks, stages);
  }

  // A row a team, and several blocks on a multiprocessor, which keep memory busy while one reduces.
  RowPlan staged() const {
    if (fits_warp(wanted_slots())) return with_threads(128, lanes_for(wanted_slots()), 1, 1);
    const int slot_bytes = problem_.inputs * kPacketBytes;
    int64_t blocks =
        spread(cluster_for(knob("K_KB", problem_.aligned ? 48 : 112) * kKiB / slot_bytes));
    const auto block_bytes = [&] { return ceil_div(packets_, blocks) * slot_bytes; };
    if (block_bytes() > knob("K_BIG_KB", problem_.aligned ? 56 : 112) * kKiB)
      blocks = widest_cluster(kMaxClusterBlocks);
    return across_blocks(blocks, kMaxRowThreads / (block_bytes() > kHalfOfSharedBytes ? 1 : 2), 1);
  }

  // One block on each multiprocessor, so that partial sums are few, with later rows already
  // loading.
  RowPlan looping() const {
    const int64_t blocks = cluster_for(kMaxLoopingThreads * held_slots(), kMaxClusterBlocks);
    int team = fits_warp(held_slots())
                   ? lanes_for(held_slots())
                   : warps_for(blocks, knob("K_SLOTS", held_slots()), kMaxLoopingThreads);
    // A team that has the block to itself may as well use all of it.
    if (2 * team > kMaxLoopingThreads && knob("K_SPREAD", 1) != 0)
      team = warps_for(blocks, 1, kMaxLoopingThreads);
    const int64_t busy_threads =
        round_up(ceil_div(problem_.rows + 1, device_.multiprocessors) * team, kWarp);
    const auto most = static_cast<int>(
        std::min<int64_t>(std::max(team, knob("K_BLOCK", kMaxLoopingThreads)), busy_threads));
    RowPlan plan = with_threads(most / team * team, team, blocks, 1);
    for (int stages = 2; stages <= knob("K_STAGES", kMaxStages); ++stages) {
      const RowPlan deeper = with_threads(plan.block_threads, team, blocks, stages);
      if (fits(deeper) && (stages == 2 || deeper.shared_bytes() <= knob("K_KB", 128) * kKiB))
        plan = deeper;
    }
    return plan;
  }

  int64_t widest_cluster(int most) const { return std::min(most, device_.max_cluster_blocks); }

  // The smallest cluster, up to `most`, that leaves each block at most `block_packets` of the row.
  int64_t cluster_for(int block_packets, int most = kUsualClusterBlocks) const {
    return std::min(power_of_two_from(ceil_div(packets_, block_packets)), widest_cluster(most));
  }

  // Widens a cluster while rows are too few to occupy the device.
  int64_t spread(int64_t blocks) const {
    const int64_t most = cluster_for(16 * kKiB / kPacketBytes);
    while (2 * blocks <= most && problem_.rows * blocks < 2 * device_.multiprocessors) blocks *= 2;
    return blocks;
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
