// Chooses and launches the kernels of tile_kernel.cuh.
#pragma once

#include "cuda/lift_limits.cuh"
#include "cuda/row_slot.cuh"
#include "cuda/sum.cuh"
#include "ops/norm/group_norm/tile_first.cuh"
#include "ops/norm/group_norm/tile_kernel.cuh"
#include "ops/norm/group_norm/tile_last.cuh"

namespace stepfuse::cuda {

template <class Pass>
bool moves_packets(const GroupShape& shape, const GroupTiling& tiling, const Pass& pass) {
  const Rows& x = pass.inputs.back();
  const int lanes = sizeof(Packet) / size_of(x.dtype);
  const auto all = [&](const auto& holds) {
    return std::ranges::all_of(pass.inputs, holds) && holds(pass.out);
  };
  if (!shape.channels_last) return all([&](const Rows& rows) { return is_in_step(rows, x); });
  const int strip = tiling.tile_groups * tiling.group_segments;
  return shape.channels % lanes == 0 && strip % lanes == 0 &&
         (tiling.group_segments == shape.group_channels || shape.group_channels % lanes == 0) &&
         all([](const Rows& rows) { return is_aligned(rows); });
}

// From the rows of shares to the row of totals.
inline void add_up_board(const CudaCall& call, const GroupTiling& tiling, GroupTotals* board) {
  const auto cell = [tiling, board] __device__(int64_t group, int row) {
    const auto [unit, own] = tiling.tile_groups.divide(group);
    return &Board(tiling, board, unit).cell(row, own);
  };
  sum_each<GroupTotals>(
      call, tiling.units * tiling.tile_groups, tiling.unit_tiles,
      [cell] __device__(int64_t group, int64_t tile) { return *cell(group, tile); },
      [cell, row = int{tiling.unit_tiles}] __device__(int64_t group, const GroupTotals& sums) {
        *cell(group, row) = sums;
      });
}

// About what memory can read, over all of Hopper's multiprocessors, while it writes as much.
inline constexpr int kPacketsPerCycle = 110;

template <class Tile, class Pass>
void launch_tiles(const CudaCall& call, TileJob job, const Pass& pass) {
  // From so many on, blocks wait long enough for memory to idle.
  constexpr int kManyTiles = 32;
  constexpr auto kKernel = tile_kernel<Tile, Pass>;
  const GroupTiling& tiling = job;
  const int64_t blocks = tiling.units * tiling.unit_tiles;
  if (blocks > kMaxGridBlocks) {
    unsupported(Fault::kShape, "x", " has more channels than one launch can cover");
  }
  lift_limits<kKernel>(call.device, sizeof(typename Tile::Entries));
  const LaunchShape shape{static_cast<unsigned>(blocks), static_cast<unsigned>(job.threads),
                          tiling.shared_packets * sizeof(Packet)};
  const int64_t resident = resident_count(call, kKernel, shape);
  if (blocks >= 2 * resident) job.staggered_blocks = resident;
  const auto launch_as = [&](TileMode mode, int packets_per_cycle = kPacketsPerCycle) {
    job.mode = mode;
    job.stagger_cycles =
        tiling.shared_packets * tiling.tile_batches / kRingBatches / packets_per_cycle;
    launch(call, kKernel, shape, job, pass);
  };
  if (tiling.unit_tiles == 1 || !pass.out) return launch_as(TileMode::kAlone);
  if (tiling.unit_tiles > resident * 2 / 3) {
    // Blocks that wait for no others are done sooner, and sooner still if they write nothing.
    launch_as(TileMode::kMeasure, 3 * kPacketsPerCycle);
    add_up_board(call, tiling, job.scratch.board);
    return launch_as(TileMode::kMap, 2 * kPacketsPerCycle);
  }

  // Only GPUs that take large tiles have the L2 cache for it.
  if (tiling.size == TileSize::kLarge && tiling.unit_tiles >= kManyTiles && !tiling.overflows()) {
    job.prefetch_distance = std::min(resident / 2, (resident - tiling.unit_tiles) * 2 / 3);
  }
  const int64_t cells = tiling.board_cells();
  launch(call, clear_board_kernel<Pass>,
         {static_cast<unsigned>(ceil_div(cells, kMaxTileThreads)), kMaxTileThreads}, job, pass,
         cells);
  launch_as(TileMode::kTogether);
}

inline TileSize tile_size_for(const Device& device) {
  const DeviceLimits& limits = device.limits();
  const bool has_room = limits.max_shared_bytes >= kLeastSharedBytesForLargeTiles;
  // Portable kernels take the small ones, as older GPUs do.
  return has_room && limits.overlaps_launches ? TileSize::kLarge : TileSize::kSmall;
}

template <class Pass>
void run_tiles(const CudaCall& call, const GroupShape& shape, const GroupTiling& tiling,
               const GroupTiling::Scratch& scratch, const Pass& pass) {
  if (shape.empty()) return;
  dispatch_float(pass.inputs.back().dtype, [&]<class T>(T) {
    const TileJob job{{tiling, static_cast<int>(shape.batch), static_cast<int>(shape.positions),
                       shape.channels, shape.groups, shape.group_channels, shape.channels_last,
                       moves_packets(shape, tiling, pass)},
                      scratch};
    if (!shape.channels_last) return launch_tiles<ChannelsFirstTile<T, Pass>>(call, job, pass);
    if (tiling.overflows()) return launch_tiles<ChannelsLastTile<T, Pass, true>>(call, job, pass);
    launch_tiles<ChannelsLastTile<T, Pass, false>>(call, job, pass);
  });
}

}  // namespace stepfuse::cuda
