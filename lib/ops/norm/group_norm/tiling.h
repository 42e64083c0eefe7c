// How a GPU cuts group norm into tiles that fit in shared memory. Host arithmetic only.
//
// A segment is one channel at one part of its positions. A tile holds segments of one or more
// groups, and a unit is the tiles that hold all of the same groups.
//
//   Channels first, a tile is a stretch of memory: several whole groups, or a piece of one.
//   Channels last, it is a strip of channels at one part of the positions.
#pragma once

#include <array>
#include <initializer_list>

#include "core/divisor.h"
#include "core/workspace.h"
#include "ops/norm/group_norm/shape.h"

namespace stepfuse {

// A thread looks after one segment, so a tile has no more segments than its block has threads.
inline constexpr int kMaxTileThreads = 256;
// Fewer serve where they can, since a thread's set-up costs as much as ten packets.
inline constexpr int kFewTileThreads = 128;

// Several blocks must share a multiprocessor, so that some load while others compute.
enum class TileSize { kSmall, kLarge };
inline constexpr int kLeastSharedBytesForLargeTiles = 220 * 1024;

// A group's two sums.
using GroupTotals = std::array<double, 2>;

struct GroupTiling {
  int threads = kFewTileThreads;
  Divisor parts;  // of a channel's positions
  int part_positions = 0;
  int tile_groups = 1;
  int group_segments = 1;  // in one tile
  int group_lanes = 1;     // that add up a group's segments, and its tiles
  Divisor unit_tiles;
  // Units do not cross from one run of groups to the next. A run is a sample, or a dense batch.
  int run_groups = 1;
  Divisor run_units;
  int64_t units = 0;
  // Of shared memory: for each input, and in all.
  int input_packets = 0;
  int shared_packets = 0;

  // Channels first: the lanes that share a segment, and the positions, or more than a tile holds.
  int segment_lanes = 1;
  Divisor channel_length;
  // Channels last: the packets in a row, and the rows that the block takes at once.
  Divisor columns;
  int pass_rows = 1;

  // `tensors` are the inputs, then the output if there is one.
  GroupTiling(const GroupShape& shape, TileSize size, int inputs,
              std::initializer_list<Rows> tensors);

  // For units of several tiles.
  struct Scratch {
    GroupTotals* shares;  // [batch, groups, unit_tiles]
    GroupTotals* totals;  // [batch, groups]
    float* pivots;        // [batch, groups]
  };
  Scratch take_scratch(const GroupShape& shape, Workspace& workspace) const;

 private:
  void cut_channels_first(const GroupShape& shape, int packets, int lanes);
  void cut_channels_last(const GroupShape& shape, int packets, int lanes);
};

}  // namespace stepfuse
