// Group norm in tiles, a block for each. A block sums its tile, learns the sums of the unit's other
// tiles, and maps the tile from shared memory, so memory is read once. A unit too large for its
// blocks to run together is measured by one launch and mapped by another.
//
// A pass is a struct with
//
//   kInputs, inputs, out         Rows, of which x is the last input; `out` is optional
//   kFindsOrigin                 whether a segment's origin is the mean of a sample of it
//   Channel channel(index, group, pivot)             what a segment needs; it has an `origin`
//   static add(sums, elements, origin)               adds one element of each input
//   GroupTotals share(channel, sums, count)          a segment's share of its group's totals
//   keep(part in the batch, index, channel, sums)    called once for each segment
//   float4 coefficients(channel, totals)
//   save(group, channel, totals)                     called once for each group
//   static float map(coefficients, elements)
//
// A pivot is a group's first value. It is given only to a pass that finds origins.
#pragma once

#include "cuda/lift_limits.cuh"
#include "cuda/row_slot.cuh"
#include "cuda/sum.cuh"
#include "ops/norm/group_norm/shares.cuh"
#include "ops/norm/group_norm/tile_first.cuh"
#include "ops/norm/group_norm/tile_last.cuh"

namespace stepfuse::cuda {

enum class TileMode {
  kAlone,     // a tile is a whole unit
  kTogether,  // a unit's blocks wait for each other's shares
  kMeasure,
  kMap,
};

struct TileJob : TileGrid {
  GroupTiling::Scratch scratch;
  TileMode mode = TileMode::kAlone;
  int staggered_blocks = 0;
  int stagger_cycles = 0;  // from one of them to the next
};

// Blocks that start together stay in step, and memory then idles while they all compute.
__device__ __forceinline__ void stagger(const TileJob& job) {
  if (blockIdx.x >= job.staggered_blocks) return;
  const long long start = clock64();
  while (clock64() - start < blockIdx.x * job.stagger_cycles) __nanosleep(100);
}

template <class Pass>
__device__ __forceinline__ float pivot_of(const TileGrid& grid, const Pass& pass, int group) {
  const auto [sample, index] = grid.sample_groups.divide(group);
  const int64_t channel = index * grid.group_channels;
  return pass.inputs.back()[sample].get(grid.channels_last ? channel : channel * grid.positions);
}

template <class Tile, class Pass>
__global__ void __launch_bounds__(Tile::kMaxThreads, 4)
    tile_kernel(const __grid_constant__ TileJob job, const __grid_constant__ Pass pass) {
  __shared__ TileEntry entries[Tile::kMaxThreads];
  __shared__ GroupTotals shares[Tile::kMaxThreads];
  // Otherwise the kernel before this one has waited, and it writes only the scratch.
  if (job.mode != TileMode::kTogether) await_earlier_kernels();

  stagger(job);
  // Mapping starts with what measuring left in the L2 cache.
  const auto [unit, own_tile] =
      job.unit_tiles.divide(job.mode == TileMode::kMap ? gridDim.x - 1 - blockIdx.x : blockIdx.x);

  // One turn is the rule. But if other work keeps some of the unit's blocks from starting, waiting
  // for them could last for ever. This block then measures each tile itself, and its own again.
  for (int turn = 0;; ++turn) {
    const int number = job.unit_tiles.divide(own_tile + turn).remainder;
    const Tile tile(job, pass, unit, number);
    tile.load(pass);
    await_earlier_kernels();

    const Segment segment = tile.segment();
    const auto [sample, index] = job.channels.divide(segment.channel);
    const auto [group, in_group] = job.group_channels.divide(segment.channel);
    typename Pass::Channel channel{};
    if (segment.count > 0) {
      float pivot = 0;
      if constexpr (Pass::kFindsOrigin) {
        pivot = job.unit_tiles > 1 ? job.scratch.pivots[group] : pivot_of(job, pass, group);
      }
      channel = pass.channel(index, group, pivot);
    }

    GroupTotals totals{};
    if (job.mode == TileMode::kMap) {
      if (segment.count > 0) totals = job.scratch.totals[group];
      await_copies();
    } else {
      const float origin = Pass::kFindsOrigin ? 0 : channel.origin;
      entries[threadIdx.x].task = {origin, segment.first, segment.first + segment.count};
      await_copies();
      __syncthreads();
      tile.sum(entries);
      __syncthreads();
      if (segment.count > 0) {
        const SegmentSums found = tile.found(entries);
        if (turn == 0) pass.keep(sample * job.parts + segment.part, index, channel, found.sums);
        totals = pass.share(channel, found, segment.count);
      }
      if (!pass.out) return;
      shares[threadIdx.x] = totals;
      __syncthreads();

      const Team team(job.group_lanes);
      const bool leads_team = team.number < tile.groups && team.lane == 0;
      GroupTotals* const own_shares = shares + team.number * job.group_segments;
      if (team.warp_is_within(tile.groups)) {
        totals = {};
        for (int i = team.lane; team.number < tile.groups && i < job.group_segments;
             i += team.lanes) {
          totals = Add{}(totals, own_shares[i]);
        }
        totals = reduce_lanes(totals, team.lanes, Add{});
      }

      if (job.mode != TileMode::kAlone) {
        const Shares board(job.scratch.shares, job.unit_tiles, tile.first_group + team.number);
        if (leads_team) board.give(number, totals);
        if (job.mode == TileMode::kMeasure) return;
        const int tries = number != own_tile ? 0 : turn == 0 ? Shares::kPatience : INT_MAX;
        if (!board.await(team, tile.groups, tries, totals)) continue;
      }
      __syncwarp();  // the team has read its shares
      if (leads_team) own_shares[0] = totals;
      __syncthreads();
      if (segment.count > 0) totals = shares[(group - tile.first_group) * job.group_segments];
    }

    if (segment.entry >= 0) {
      entries[segment.entry].coefficients = pass.coefficients(channel, totals);
      if (in_group == 0 && segment.part == 0) pass.save(group, channel, totals);
    }
    __syncthreads();
    return tile.map(pass.out, entries);
  }
}

// Marks the shares absent, and keeps the pivots, which mapping in place would overwrite.
template <class Pass>
__global__ void clear_shares_kernel(const __grid_constant__ TileJob job,
                                    const __grid_constant__ Pass pass, int64_t count) {
  await_earlier_kernels();
  admit_next_kernel();
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const double absent = __longlong_as_double(Shares::kAbsent);
  job.scratch.shares[i] = {absent, absent};
  if (Pass::kFindsOrigin && i < job.batch * job.sample_groups) {
    job.scratch.pivots[i] = pivot_of(job, pass, i);
  }
}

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

template <class Tile, class Pass>
void launch_tiles(const CudaCall& call, TileJob job, const Pass& pass) {
  // Each block of a unit reads them all.
  constexpr int kMostShares = 1024;
  // About what memory takes to read and write them, over all of Hopper's multiprocessors.
  constexpr int kPacketsPerCycle = 85;
  constexpr auto kKernel = tile_kernel<Tile, Pass>;
  const GroupTiling& tiling = job;
  const int64_t blocks = tiling.units * tiling.unit_tiles;
  if (blocks > kMaxGridBlocks) {
    unsupported(Fault::kShape, "x", " has more channels than one launch can cover");
  }
  lift_limits<kKernel>(call.device, Tile::kMaxThreads * (sizeof(TileEntry) + sizeof(GroupTotals)));
  const LaunchShape shape{static_cast<unsigned>(blocks), static_cast<unsigned>(job.threads),
                          tiling.shared_packets * sizeof(Packet)};
  const int64_t resident = resident_count(call, kKernel, shape);
  if (blocks >= 2 * resident) job.staggered_blocks = resident;
  job.stagger_cycles = tiling.shared_packets / kPacketsPerCycle;
  const auto launch_as = [&](TileMode mode) {
    job.mode = mode;
    launch(call, kKernel, shape, job, pass);
  };
  if (tiling.unit_tiles == 1 || !pass.out) return launch_as(TileMode::kAlone);

  const int64_t groups = job.batch * job.sample_groups;
  const int64_t count = groups * tiling.unit_tiles;
  launch(call, clear_shares_kernel<Pass>,
         {static_cast<unsigned>(ceil_div(count, kMaxTileThreads)), kMaxTileThreads}, job, pass,
         count);
  if (tiling.unit_tiles <= resident / 2 && tiling.unit_tiles * tiling.tile_groups <= kMostShares) {
    return launch_as(TileMode::kTogether);
  }
  launch_as(TileMode::kMeasure);
  sum_each<GroupTotals>(
      call, groups, tiling.unit_tiles,
      [shares = job.scratch.shares, tiles = int{tiling.unit_tiles}] __device__(
          int64_t group, int64_t tile) { return shares[group * tiles + tile]; },
      [totals = job.scratch.totals] __device__(int64_t group, const GroupTotals& sums) {
        totals[group] = sums;
      });
  launch_as(TileMode::kMap);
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
    if (shape.channels_last) return launch_tiles<ChannelsLastTile<T, Pass>>(call, job, pass);
    launch_tiles<ChannelsFirstTile<T, Pass>>(call, job, pass);
  });
}

}  // namespace stepfuse::cuda
