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
// A team of fewer lanes reads parts of cache lines, which costs up to a quarter of the speed.
constexpr int kLineThreads = 128 / kPacketBytes;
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
    // A block that loops should be large, as the workspace bounds how many there are.
    const int warp_slots = loops() ? std::max(wanted_slots(), knob("K_NARROW", 4)) : wanted_slots();
    if (packets_ <= kWarp * warp_slots) return within_warp();
    if (problem_.pattern == RowPattern::kMap) {
      const int threads = knob("K_THREADS", 256);
      return across_blocks(ceil_div(packets_, threads * wanted_slots()), threads, 0);
    }
    if (problem_.pattern == RowPattern::kReduce) {
      return across_blocks(spread(cluster_for(kPacketBytes, 512 * kKiB)), 256, 0);
    }
    for (int stages = most_stages(); stages > 0; --stages) {
      if (const RowPlan plan = on_chip(stages); fits(plan)) return plan;
    }
    // The fewer rows in flight, the more of a second pass the L2 cache serves.
    return across_blocks(std::min(kUsualClusterBlocks, device_.max_cluster_blocks), 512, 0);
  }

 private:
  bool loops() const { return problem_.column_sums > 0; }
  int most_stages() const { return loops() ? knob("K_STAGES", 2) : 1; }
  int wanted_slots() const { return knob("K_SLOTS", problem_.wanted_slots); }
  int sum_packets() const { return problem_.column_sums * lanes_ / 4; }

  bool fits(const RowPlan& plan) const {
    return plan.shared_bytes() <= device_.max_shared_bytes - kRowStaticSharedBytes;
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
    plan.sums_offset = stages * plan.stage_cells;
    plan.slot_cells = plan.sums_offset + sum_packets() * block;
    return plan;
  }

  RowPlan within_warp() const {
    const int stages = problem_.pattern == RowPattern::kMultiPass ? most_stages() : 0;
    const int64_t for_lines =
        knob("K_TEAM", problem_.aligned || stages > 0 ? kLineThreads : 2 * kLineThreads);
    // A kernel with a costly set-up gains more from a second slot than from whole lines.
    const int64_t most_useful = power_of_two_from(ceil_div(packets_, wanted_slots() >= 8 ? 2 : 1));
    const auto team = static_cast<int>(
        std::clamp<int64_t>(std::max(power_of_two_from(ceil_div(packets_, wanted_slots())),
                                     std::min(for_lines, most_useful)),
                            problem_.least_team, kWarp));
    int block = knob("K_BLOCK", loops() ? 256 : 128);
    while (block > kWarp &&
           with_threads(block, team, 1, stages).shared_bytes() > knob("K_KB", 64) * kKiB)
      block /= 2;
    return with_threads(block, team, 1, stages);
  }

  RowPlan across_blocks(int64_t row_blocks, int most_threads, int stages) const {
    // Clusters and unaligned rows cost each thread more to set up, so they get fewer threads.
    const bool costly = stages > 0 && !loops() && (row_blocks > 1 || !problem_.aligned);
    const int64_t block_packets = ceil_div(packets_, row_blocks);
    const int64_t slots = std::max<int64_t>(
        {wanted_slots(), costly ? knob("K_COSTLY", 8) : 0, ceil_div(block_packets, most_threads)});
    const auto threads = static_cast<int>(round_up(ceil_div(block_packets, slots), kWarp));
    return with_threads(threads, threads, row_blocks, stages);
  }

  // Several blocks on a multiprocessor keep memory busy while one of them reduces.
  RowPlan on_chip(int stages) const {
    const int slot_bytes = (stages * problem_.inputs + sum_packets()) * kPacketBytes;
    const int usual_bytes = knob("K_KB", problem_.aligned && !loops() ? 64 : 112) * kKiB;
    const int64_t blocks =
        spread(std::max(cluster_for(slot_bytes, usual_bytes),
                        cluster_for(slot_bytes, knob("K_BIG_KB", 100) * kKiB, kMaxClusterBlocks) >
                                kUsualClusterBlocks
                            ? std::min(kMaxClusterBlocks, device_.max_cluster_blocks)
                            : int64_t{1}));
    const bool alone = ceil_div(packets_, blocks) * slot_bytes > kHalfOfSharedBytes;
    return across_blocks(blocks, knob("K_THREADS", alone ? kMaxRowThreads : kMaxRowThreads / 2),
                         stages);
  }

  // The smallest cluster, up to `most`, that leaves each block at most `block_bytes` of the row.
  int64_t cluster_for(int packet_bytes, int block_bytes, int most = kUsualClusterBlocks) const {
    return std::min<int64_t>({power_of_two_from(ceil_div(packets_, block_bytes / packet_bytes)),
                              most, device_.max_cluster_blocks});
  }

  // Widens a cluster while rows are too few to occupy the device.
  int64_t spread(int64_t blocks) const {
    const int64_t most = cluster_for(kPacketBytes, 16 * kKiB);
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
