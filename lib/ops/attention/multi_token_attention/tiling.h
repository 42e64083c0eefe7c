// How the tiled CUDA kernels cut a filter into pieces of a size that they are compiled for. Free of
// CUDA, because a size query must work in any build.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "ops/attention/multi_token_attention/convolution.h"

namespace stepfuse {

// A piece holds some taps from one input channel to a block of output channels.
struct PieceShape {
  static constexpr std::array kWidths{3, 7, 11};
  static constexpr int kChannelBlock = 4;
  // A thread keeps a sum for each weight of a piece when it makes their gradients.
  static constexpr int kMaxWeights = 72;

  int width;
  int channels;

  constexpr int reach() const { return width / 2; }
  constexpr int height() const { return std::min(width, kMaxWeights / (width * channels)); }
  // Packed, a piece is [height][width][channels] floats whose rows start on 16 bytes.
  constexpr int row_floats() const { return round_up(width * channels, 4); }
  constexpr int floats() const { return height() * row_floats(); }
};

// Where a piece starts in the filter.
struct FilterPiece {
  int channel;
  int tap_row;
  int tap_column;
};

struct Tiling {
  PieceShape shape{PieceShape::kWidths.back(), 1};
  int piece_height = 0;
  int channel_blocks = 0;  // in each group
  int row_pieces = 0;
  int column_pieces = 0;
  int pieces = 0;  // for each block of channels
  // Pieces are filled out with zeros, on both sides if that centres them on their output, since
  // only then do loads start on a packet. A zero carries a NaN a few columns further along a row.
  int first_tap_column = 0;

  static bool serves(const Convolution& op) {
    const auto is_plain = [](const Axis& axis) { return axis.stride == 1 && axis.dilation == 1; };
    return is_plain(op.vertical) && is_plain(op.horizontal) && op.input.size > 0;
  }

  explicit Tiling(const Convolution& op) {
    const Axis& across = op.horizontal;
    for (const int width : PieceShape::kWidths) {
      if (across.taps <= width) shape.width = std::min(shape.width, width);
    }
    if (op.output.channels > PieceShape::kChannelBlock / 2) {
      shape.channels = PieceShape::kChannelBlock;
    }
    piece_height = shape.height();
    channel_blocks = ceil_div(op.output.channels, shape.channels);
    row_pieces = ceil_div(op.vertical.taps, piece_height);
    column_pieces = ceil_div(across.taps, shape.width);
    pieces = op.input.channels * row_pieces * column_pieces;
    const int spare = column_pieces * shape.width - across.taps;
    first_tap_column = -std::clamp(shape.reach() - across.padding, 0, spare);
  }

  constexpr FilterPiece piece(int index) const {
    return {index / column_pieces / row_pieces, index / column_pieces % row_pieces * piece_height,
            first_tap_column + index % column_pieces * shape.width};
  }

  // To the piece of the next index, without dividing.
  constexpr void advance(FilterPiece& piece, const Convolution& op) const {
    if ((piece.tap_column += shape.width) < op.horizontal.taps) return;
    piece.tap_column = first_tap_column;
    if ((piece.tap_row += piece_height) < op.vertical.taps) return;
    piece.tap_row = 0;
    ++piece.channel;
  }

  int64_t packed_floats(const Convolution& op) const {
    return int64_t{op.groups} * channel_blocks * pieces * shape.floats();
  }
};

// At stride 1, the input's gradient is this convolution of the output's, by the filter turned half
// a circle and with its channels exchanged.
constexpr Convolution reversed(Convolution op) {
  std::swap(op.input, op.output);
  op.vertical.padding = op.vertical.taps - 1 - op.vertical.padding;
  op.horizontal.padding = op.horizontal.taps - 1 - op.horizontal.padding;
  return op;
}

}  // namespace stepfuse
