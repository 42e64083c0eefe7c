// Group norm in tiles, a block for each. A block sums its tile, learns the sums of the unit's other
// tiles, and maps the tile from shared memory, so memory is read once. A unit too large for its
// blocks to run together is measured by one launch and mapped by another.
//
// A pass is a struct with
//
//   kInputs, inputs, out         Rows, of which x is the last input; `out` is optional
//   kFindsOrigin                 whether a segment's origin is the mean of a sample of it
//   Channel channel(index, group)                    what a segment needs; it has an `origin`
//   static add(sums, elements, origin)               adds one element of each input
//   GroupTotals share(channel, sums, count)          a segment's share of its group's totals
//   keep(part in the batch, index, channel, sums)    called once for each segment
//   float4 coefficients(channel, totals)
//   save(group, channel, totals)                     called once for each group
//   static float map(coefficients, elements)
//
// If a pass finds origins, a Channel's `origin` is set to its group's first value, the pivot.
#pragma once

#include "ops/norm/group_norm/board.cuh"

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
  int stagger_cycles = 0;     // from one of them to the next
  int prefetch_distance = 0;  // in blocks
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

// From each segment's share to each group's.
__device__ __forceinline__ void add_up_segments(const TileJob& job, const auto& entries,
                                                GroupTotals* totals, int groups) {
  const Team team(job.group_lanes);
  if (!team.warp_is_within(groups)) return;
  const int segments = groups > team.number ? job.group_segments : 0;
  GroupTotals sums{};
  for (int i = team.lane; i < segments; i += team.lanes) {
    sums = Add{}(sums, entries[team.number * segments + i].share);
  }
  sums = reduce_lanes(sums, team.lanes, Add{});
  if (segments > 0 && team.lane == 0) totals[team.number] = sums;
}

// While a block waits for shares, it has the L2 cache fetch the tile of one that is yet to start.
template <class Tile, class Pass>
__device__ __forceinline__ void prefetch_later_tile(const TileJob& job, const Pass& pass) {
  const unsigned block = blockIdx.x + job.prefetch_distance;
  if (job.prefetch_distance == 0 || block >= gridDim.x) return;
  const auto [unit, number] = job.unit_tiles.divide(block);
  Tile(job, pass, unit, number).prefetch();
}

template <class Tile, class Pass>
__global__ void __launch_bounds__(Tile::kMaxThreads, Tile::kResidentBlocks)
    tile_kernel(const __grid_constant__ TileJob job, const __grid_constant__ Pass pass) {
  __shared__ typename Tile::Entries entries;
  // This call's first kernel waits before it admits any other, and since then only scratch has been
  // written. So these two may load their inputs at once.
  const bool follows_own_kernel = job.mode == TileMode::kTogether || job.mode == TileMode::kMap;
  if (!follows_own_kernel) await_earlier_kernels();
  admit_next_kernel();

  stagger(job);
  // Mapping starts with what measuring left in the L2 cache.
  const auto [unit, own_tile] =
      job.unit_tiles.divide(job.mode == TileMode::kMap ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  const Board board(job, job.scratch.board, unit);

  // One turn is the rule. But if other work keeps some of the unit's blocks from starting, waiting
  // for them could last for ever. This block then measures each tile itself, and its own again.
  for (int turn = 0;; ++turn) {
    const int number = job.unit_tiles.divide(own_tile + turn).remainder;
    const Tile tile(job, pass, unit, number);
    const Segment segment = tile.segment();
    const auto [sample, index] = job.channels.divide(segment.channel);
    const auto [group, in_group] = job.group_channels.divide(segment.channel);
    const bool starts_group = segment.count > 0 && in_group == 0 && segment.part == 0;
    // These few loads would come late behind the tile's.
    typename Pass::Channel channel{};
    if (segment.count > 0) channel = pass.channel(index, group);
    tile.load(/*only_to_map=*/job.mode == TileMode::kMap);
    await_earlier_kernels();
    if (Pass::kFindsOrigin && segment.count > 0) {
      channel.origin = follows_own_kernel ? job.scratch.pivots[group] : pivot_of(job, pass, group);
      if (job.mode == TileMode::kMeasure && starts_group)
        job.scratch.pivots[group] = channel.origin;
    }

    GroupTotals* const totals = tile.totals();
    if (job.mode == TileMode::kMap) {
      if (threadIdx.x < tile.groups) totals[threadIdx.x] = board.cell(job.unit_tiles, threadIdx.x);
      await_copies();
      __syncthreads();
    } else {
      TileEntry& entry = entries[threadIdx.x];
      const float origin = Pass::kFindsOrigin ? 0 : channel.origin;
      entry.task = {origin, segment.first, segment.first + segment.count};
      tile.await_start();
      __syncthreads();
      tile.sum(entries);
      __syncthreads();
      GroupTotals share{};
      if (segment.count > 0) {
        const SegmentSums found = tile.found(entry);
        if (turn == 0) pass.keep(sample * job.parts + segment.part, index, channel, found.sums);
        share = pass.share(channel, found, segment.count);
      }
      if (!pass.out) return;
      entry.share = share;
      __syncthreads();
      add_up_segments(job, entries, totals, tile.groups);
      __syncthreads();

      if (job.mode != TileMode::kAlone) {
        if (turn == 0) {
          board.post(number, totals, tile.groups);
          if (job.mode == TileMode::kMeasure) return;
          prefetch_later_tile<Tile>(job, pass);
        } else {
          board.post_if_absent(number, totals, tile.groups);
        }
        if (number != own_tile) continue;
        const int tries = turn == 0 ? Board::kPatience : Board::kForEver;
        if (!board.collect(tries, Team(job.group_lanes), totals, tile.groups)) continue;
      }
    }

    if (segment.entry >= 0) {
      const GroupTotals own = totals[group - tile.first_group];
      entries[segment.entry].coefficients = pass.coefficients(channel, own);
      if (starts_group) pass.save(group, channel, own);
    }
    __syncthreads();
    return tile.map(entries);
  }
}

// Marks the shares absent, and keeps the pivots, which mapping in place would overwrite.
template <class Pass>
__global__ void clear_board_kernel(const __grid_constant__ TileJob job,
                                   const __grid_constant__ Pass pass, int64_t cells) {
  await_earlier_kernels();
  admit_next_kernel();
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < cells)
    reinterpret_cast<ulonglong2*>(job.scratch.board)[i] = {Board::kAbsent, Board::kAbsent};
  if (Pass::kFindsOrigin && i < job.batch * job.sample_groups) {
    job.scratch.pivots[i] = pivot_of(job, pass, i);
  }
}

}  // namespace stepfuse::cuda
