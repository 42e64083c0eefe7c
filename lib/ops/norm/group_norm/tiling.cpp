#include "ops/norm/group_norm/tiling.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace stepfuse {
namespace {

constexpr int kWarp = 32;
constexpr int kPacketBytes = 16;
// The sizes come from sweeps on Hopper. Short channels take longer over each byte, so more blocks
// of them share a multiprocessor.
constexpr int kSmallTileBytes = 22 * 1024;
constexpr int kLargeTileBytes = 69 * 1024;
constexpr int kShortChannelsTileBytes = 40 * 1024;
constexpr int kTinyChannelsTileBytes = 52 * 1024;
constexpr int kShortChannel = 1024;
constexpr int kSectorPackets = 2;
// Of a strip in shared memory. A poor origin costs digits in proportion to a tile's rows.
constexpr int kMostRows = 512;
// With more large tiles to a unit, few units run at once, and memory idles while each adds up. So
// tiles overflow instead, as far as the L2 cache can take them.
constexpr int kMostUnitTiles = 128;
constexpr int kMostTileBatches = 10;

// The least size of piece that needs no more pieces than `most` does.
int even_piece(int64_t whole, int64_t most) {
  return static_cast<int>(ceil_div(whole, ceil_div(whole, most)));
}

int power_of_two_from(int value) {
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(value)));
}

// The most lanes for each of so many items in a block.
int team_lanes(int threads, int items) {
  return std::min(kWarp, threads / power_of_two_from(items));
}

int large_tile_bytes(const GroupShape& shape, int position_bytes) {
  if (shape.channels_last || shape.positions > kShortChannel) return kLargeTileBytes;
  // A block then has its most threads, and needs enough segments to occupy them.
  const bool is_tiny = shape.positions * position_bytes * kFewTileThreads < kShortChannelsTileBytes;
  return is_tiny ? kTinyChannelsTileBytes : kShortChannelsTileBytes;
}

}  // namespace

GroupTiling::GroupTiling(const GroupShape& shape, TileSize tile_size, int inputs,
                         std::initializer_list<Rows> tensors)
    : size(tile_size) {
  if (shape.empty()) return;
  const bool is_dense = std::ranges::all_of(
      tensors, [&](const Rows& rows) { return !rows || rows.stride == shape.sample_size(); });
  const int64_t runs = is_dense && !shape.channels_last ? 1 : shape.batch;
  run_groups = shape.batch * shape.groups / runs;

  const int element_bytes = size_of(tensors.begin()->dtype);
  const int lanes = kPacketBytes / element_bytes;
  const int bytes =
      size == TileSize::kLarge ? large_tile_bytes(shape, inputs * element_bytes) : kSmallTileBytes;
  const int packets = bytes / kPacketBytes;
  if (shape.channels_last) {
    cut_channels_last(shape, inputs, packets, lanes);
  } else {
    cut_channels_first(shape, packets / inputs, lanes);
  }
  run_units = ceil_div(run_groups, tile_groups);
  units = runs * run_units;
  shared_packets += inputs * input_packets + tile_groups;
  board_width = round_up(tile_groups, kLinePackets);
  const int terms = std::max(std::min<int>(unit_tiles, kMaxTileThreads), group_segments);
  group_lanes = std::min(team_lanes(threads, tile_groups), power_of_two_from(ceil_div(terms, 4)));
}

void GroupTiling::cut_channels_first(const GroupShape& shape, int packets, int lanes) {
  const bool few_threads_fill_it = shape.positions * kFewTileThreads >= packets * lanes;
  if (!few_threads_fill_it || shape.positions > kShortChannel) threads = kMaxTileThreads;
  // Long channels are cut so that each warp has a segment.
  const int most_positions = packets / (threads / kWarp * kLinePackets) * kLinePackets * lanes;
  part_positions = even_piece(shape.positions, most_positions);
  if (shape.positions > most_positions)
    part_positions = round_up(part_positions, kLinePackets * lanes);
  parts = ceil_div(shape.positions, part_positions);
  channel_length = std::min<int64_t>(shape.positions, (packets + 1) * lanes);

  const int64_t segments = shape.group_channels * parts;
  const int fitting = std::min(packets * lanes / part_positions, threads);
  group_segments = even_piece(segments, fitting);
  unit_tiles = ceil_div(segments, group_segments);
  tile_groups = std::clamp<int64_t>(fitting / segments, 1, run_groups);
  segment_lanes = team_lanes(threads, tile_groups * group_segments);
  // A tile may start anywhere in a packet.
  input_packets =
      round_up(ceil_div(tile_groups * group_segments * part_positions, lanes) + 1, kLinePackets);
}

void GroupTiling::cut_channels_last(const GroupShape& shape, int inputs, int packets, int lanes) {
  group_segments = std::min<int64_t>(shape.group_channels, threads);
  const int unit_strips = ceil_div(shape.group_channels, group_segments);
  // A strip is whole sectors if it can be, and a cache line or more.
  int step = group_segments;
  for (const int multiple : {lanes, kSectorPackets * lanes}) {
    if (std::lcm(group_segments, multiple) <= threads) step = std::lcm(step, multiple);
  }
  const int widest = threads / step * step;
  const int narrowest = std::min(round_up(kLinePackets * lanes, step), widest);

  // Returns the rows that shared memory then holds.
  const auto take_strips_of = [&](int channels) {
    tile_groups = std::min<int64_t>(channels / group_segments, shape.groups);
    columns = ceil_div(tile_groups * group_segments, lanes);
    pass_rows = threads / columns;
    shared_packets = threads / kWarp * columns * column_sum_packets(lanes);
    return std::min((packets - shared_packets) / inputs / columns, kMostRows);
  };
  // With few positions, a strip widens to fill its tile.
  const int filling = std::min<int64_t>(packets / inputs / shape.positions * lanes, widest);
  int held_rows = take_strips_of(std::max(narrowest, filling / step * step));
  part_positions = even_piece(shape.positions, held_rows);

  const int most_parts = kMostUnitTiles / unit_strips;
  if (size == TileSize::kLarge && shape.positions > int64_t{most_parts} * held_rows) {
    const int batch_rows = held_rows / (kRingBatches * pass_rows) * pass_rows;
    if (shape.positions <= int64_t{most_parts} * kMostTileBatches * batch_rows) {
      held_rows = kRingBatches * batch_rows;
      part_positions = ceil_div(shape.positions, most_parts);
      tile_batches = ceil_div(part_positions, batch_rows);
    } else {
      // Memory will be read twice, so narrow strips gain nothing.
      held_rows = take_strips_of(widest);
      part_positions = even_piece(shape.positions, held_rows);
    }
  }
  parts = ceil_div(shape.positions, part_positions);
  unit_tiles = parts * unit_strips;
  held_rows = std::min(held_rows, part_positions);
  batch_passes = ceil_div(held_rows, kRingBatches * pass_rows);
  if (!overflows()) batch_passes = round_up(batch_passes, unrolled_passes(inputs));
  input_packets = round_up(held_rows * columns, kLinePackets);
}

GroupTiling::Scratch GroupTiling::take_scratch(const GroupShape& shape,
                                               Workspace& workspace) const {
  const int64_t groups = unit_tiles > 1 ? shape.batch * shape.groups : 0;
  return {workspace.take<GroupTotals>(board_cells()), workspace.take<float>(groups)};
}

}  // namespace stepfuse
