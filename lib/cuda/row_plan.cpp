// The constants come from sweeps over each of them on Hopper, at the widths of the benchmark.
#include "cuda/row_plan.h"

#include <algorithm>
#include <bit>

#include "core/arithmetic.h"

namespace stepfuse::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kPacketBytes = 16;
constexpr int kKiB = 1024;
constexpr int kNarrowBlockThreads = 128;
constexpr int kStreamingThreads = 256;
// Larger clusters leave some multiprocessors unused, so they are for rows that need them.
constexpr int kUsualClusterBlocks = 8;
// For threads whose set-up is long: in a cluster, or on an unaligned row.
constexpr int kCostlySlots = 8;
// On the way to each multiprocessor. Memory is a tenth slower with twice as many.
constexpr int kBestBytesInFlight = 64 * kKiB;

int64_t power_of_two_from(int64_t value) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(value)));
}

class Planner {
 public:
  Planner(const RowProblem& problem, const DeviceLimits& device)
      : problem_(problem),
        device_(device),
        lanes_(kPacketBytes / problem.element_bytes),
        packets_(std::max<int64_t>(
            problem.peeled ? problem.width / lanes_ : ceil_div(problem.width, lanes_), 1)) {}

  RowPlan plan() const {
    const int slots = problem_.wanted_slots;
    if (problem_.pattern == RowPattern::kMultiPass) {
      const RowPlan plan = problem_.column_sums > 0 ? looping() : staged();
      if (fits(plan)) return plan;
      // The fewer rows in flight, the more of a second pass the L2 cache serves.
      return across_blocks(widest_cluster(kUsualClusterBlocks), slots, kMaxLoopingThreads, 0);
    }
    if (fits_warp(slots)) return with_threads(kNarrowBlockThreads, lanes_for(slots), 1, 0);
    const int64_t blocks = problem_.pattern == RowPattern::kMap
                               ? ceil_div(packets_, kStreamingThreads * slots)
                               : spread(cluster_for(512 * kKiB / kPacketBytes));
    return across_blocks(blocks, slots, kStreamingThreads, 0);
  }

 private:
  // A row a team, and several blocks on a multiprocessor, which keep memory busy while one reduces.
  RowPlan staged() const {
    int slots =
        std::max(problem_.wanted_slots, problem_.aligned && !problem_.peeled ? 0 : kCostlySlots);
    if (fits_warp(slots)) return with_threads(kNarrowBlockThreads, lanes_for(slots), 1, 1);

    const int slot_bytes = problem_.inputs * kPacketBytes;
    // A block of more than this has its multiprocessor to itself.
    const int half = device_.max_shared_bytes / 2 - kRowStaticSharedBytes / 2;
    const int usual_bytes = problem_.aligned ? 32 * kKiB : half;
    const int most_bytes = problem_.aligned ? half / 2 : half;
    int64_t blocks = spread(cluster_for(usual_bytes / slot_bytes));
    const auto block_bytes = [&] { return ceil_div(packets_, blocks) * slot_bytes; };
    if (block_bytes() > most_bytes) blocks = widest_cluster(kMaxClusterBlocks);
    // With more bytes for each column there are instructions to spare, and more threads win.
    if (blocks > 1 && problem_.inputs * problem_.element_bytes == 2)
      slots = std::max(slots, kCostlySlots);
    return across_blocks(blocks, slots, kMaxRowThreads / (block_bytes() > half ? 1 : 2), 1);
  }

  // One block on each multiprocessor, so that partial sums are few, with later rows already
  // loading.
  RowPlan looping() const {
    const int64_t blocks = cluster_for(kMaxLoopingThreads * held_slots(), kMaxClusterBlocks);
    int team = fits_warp(held_slots()) ? lanes_for(held_slots())
                                       : warps_for(blocks, held_slots(), kMaxLoopingThreads);
    // The teams that fit in a block may as well use all of it.
    if (team > kWarp)
      team = warps_for(blocks, 1, kMaxLoopingThreads / kWarp / (kMaxLoopingThreads / team) * kWarp);
    const int64_t rows_each = std::max<int64_t>(
        std::min(ceil_div(problem_.rows, device_.multiprocessors), problem_.sample_rows()), 1);
    const int64_t threads =
        std::min<int64_t>(round_up(rows_each * team, kWarp), kMaxLoopingThreads);
    const int block = static_cast<int>(threads) / team * team;
    RowPlan deep = with_threads(block, team, blocks, 2);
    // Teams within a warp never wait for each other, so with enough to load they need one stage.
    const int stage_bytes = deep.slots * deep.stage_cells * kPacketBytes;
    const bool one_is_enough = team <= kWarp && stage_bytes >= kBestBytesInFlight;
    if (one_is_enough || !fits(deep)) return with_threads(block, team, blocks, 1);
    deep.paced = team > kWarp && 4 * stage_bytes >= 3 * kBestBytesInFlight;
    return deep;
  }

  RowPlan across_blocks(int64_t row_blocks, int slots, int most_threads, int stages) const {
    const int threads = warps_for(row_blocks, slots, most_threads);
    return with_threads(threads, threads, row_blocks, stages);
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

  int held_slots() const { return held_columns(problem_.column_sums) / lanes_; }
  bool fits_warp(int slots) const { return packets_ <= kWarp * slots; }

  bool fits(const RowPlan& plan) const {
    return plan.shared_bytes() <= device_.max_shared_bytes - kRowStaticSharedBytes &&
           (problem_.column_sums == 0 || plan.slots <= held_slots());
  }

  // A team within a warp. Too few lanes would touch small pieces of many cache lines at once.
  int lanes_for(int slots) const {
    // Direct loads, and single elements, need more lanes for that than staged packets do.
    const bool direct = problem_.pattern != RowPattern::kMultiPass && packets_ > 8;
    const int64_t contiguous = 4 * (direct ? 2 : 1) * (problem_.aligned ? 1 : 2);
    // A block that loops has little else in flight, so its teams take whole cache lines.
    const int64_t line = problem_.column_sums > 0 && packets_ > 8 ? 8 : 1;
    return static_cast<int>(std::max<int64_t>({line, power_of_two_from(ceil_div(packets_, slots)),
                                               std::min(power_of_two_from(packets_), contiguous),
                                               problem_.peeled ? lanes_ : 1, problem_.least_team}));
  }

  // A team of whole warps, with about `slots` for each thread, or more if threads run out.
  int warps_for(int64_t row_blocks, int slots, int most_threads) const {
    const int64_t block_packets = ceil_div(packets_, row_blocks);
    const int64_t taken = std::max<int64_t>(slots, ceil_div(block_packets, most_threads));
    return static_cast<int>(round_up(ceil_div(block_packets, taken), kWarp));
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

int64_t groups_per_sample(int64_t resident, int64_t samples) {
  constexpr int kMostWaves = 4;
  samples = std::max<int64_t>(samples, 1);
  // The fewest waves of blocks that leave no more than a tenth of the device idle.
  int waves = 1;
  while (waves < kMostWaves && 10 * (waves * resident % samples) > waves * resident) ++waves;
  return std::max<int64_t>(waves * resident / samples, 1);
}

}  // namespace stepfuse::cuda
