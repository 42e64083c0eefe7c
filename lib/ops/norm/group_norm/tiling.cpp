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
constexpr int kLargeTileBytes = 64 * 1024;
constexpr int kShortChannelsTileBytes = 40 * 1024;
constexpr int kShortChannel = 1024;
// A strip is whole sectors if it can be, and a cache line or more.
constexpr int kSectorPackets = 2;
constexpr int kLinePackets = 8;
// Of a strip. A poor origin costs digits in proportion to them.
constexpr int kMostRows = 512;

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

}  // namespace

GroupTiling::GroupTiling(const GroupShape& shape, TileSize size, int inputs,
                         std::initializer_list<Rows> tensors) {
  if (shape.empty()) return;
  const bool is_dense = std::ranges::all_of(
      tensors, [&](const Rows& rows) { return !rows || rows.stride == shape.sample_size(); });
  const int64_t runs = is_dense && !shape.channels_last ? 1 : shape.batch;
  run_groups = shape.batch * shape.groups / runs;

  const bool has_short_channels = !shape.channels_last && shape.positions <= kShortChannel;
  const int large_bytes = has_short_channels ? kShortChannelsTileBytes : kLargeTileBytes;
  const int packets =
      (size == TileSize::kLarge ? large_bytes : kSmallTileBytes) / kPacketBytes / inputs;
  const int lanes = kPacketBytes / size_of(tensors.begin()->dtype);
  if (shape.channels_last) {
    cut_channels_last(shape, packets, lanes);
  } else {
    cut_channels_first(shape, packets, lanes);
  }
  run_units = ceil_div(run_groups, tile_groups);
  units = runs * run_units;
  shared_packets += inputs * input_packets;
  const int terms = std::max(std::min<int>(unit_tiles, kMaxTileThreads), group_segments);
  group_lanes = std::min(team_lanes(threads, tile_groups), power_of_two_from(ceil_div(terms, 4)));
}

void GroupTiling::cut_channels_first(const GroupShape& shape, int packets, int lanes) {
  const bool few_threads_fill_it = shape.positions * kFewTileThreads >= packets * lanes;
  if (!few_threads_fill_it || shape.positions > kShortChannel) threads = kMaxTileThreads;
  // Long channels are cut so that each warp has a segment.
  const int most_positions = packets / (threads / kWarp) * lanes;
  part_positions = even_piece(shape.positions, most_positions);
  if (shape.positions > most_positions) part_positions = round_up(part_positions, lanes);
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

void GroupTiling::cut_channels_last(const GroupShape& shape, int packets, int lanes) {
  group_segments = std::min<int64_t>(shape.group_channels, threads);
  int step = group_segments;
  for (const int multiple : {lanes, kSectorPackets * lanes}) {
    if (std::lcm(group_segments, multiple) <= threads) step = std::lcm(step, multiple);
  }
  // With few positions, a strip widens to fill its tile.
  const int filling = std::min<int64_t>(packets / shape.positions * lanes, threads);
  const int least = std::min(round_up(kLinePackets * lanes, step), threads / step * step);
  const int strip = std::max(least, filling / step * step);
  tile_groups = std::min<int64_t>(strip / group_segments, shape.groups);

  columns = ceil_div(tile_groups * group_segments, lanes);
  pass_rows = threads / columns;
  part_positions = even_piece(shape.positions, std::min(packets / columns, kMostRows));
  parts = ceil_div(shape.positions, part_positions);
  unit_tiles = parts * ceil_div(shape.group_channels, group_segments);
  input_packets = round_up(part_positions * columns, kLinePackets);
  shared_packets = threads / kWarp * columns * lanes / 2;  // two sums for each warp and channel
}

GroupTiling::Scratch GroupTiling::take_scratch(const GroupShape& shape,
                                               Workspace& workspace) const {
  const int64_t groups = unit_tiles > 1 ? shape.batch * shape.groups : 0;
  return {workspace.take<GroupTotals>(groups * unit_tiles), workspace.take<GroupTotals>(groups),
          workspace.take<float>(groups)};
}

}  // namespace stepfuse
