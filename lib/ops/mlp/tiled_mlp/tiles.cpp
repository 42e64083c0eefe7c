// How many rows a tile has.
#include <algorithm>

#include "gemm/pieces.h"
#include "ops/mlp/tiled_mlp/op.h"

namespace stepfuse {
namespace {

// Each tile reads every weight, and reads and writes every weight's gradient.
constexpr int64_t kPreferredRows = 4096;
// A narrow MLP needs more rows than that for a tile to outlast its launches.
constexpr int64_t kPreferredElements = int64_t{16} << 20;

TiledMlp::Tile take_rows(const TiledMlp& op, Workspace& workspace, int64_t rows) {
  const int64_t stride = padded_width(op.intermediate);
  const auto take = [&] {
    return Rows{workspace.take<char>(rows * stride * size_of(op.x.dtype)), op.x.dtype, stride};
  };
  return {rows, take(), take(), op.needs_dproduct ? take() : Rows{}};
}

size_t bytes(const TiledMlp& op, int64_t rows) {
  Workspace counter;
  take_rows(op, counter, rows);
  return counter.used();
}

// The size nearest to `wanted` that the caller's limit and the limit on roundings allow.
int64_t allowed(const TiledMlp& op, int64_t wanted) {
  if (op.tile_rows > 0) wanted = std::min(wanted, op.tile_rows);
  return std::clamp(wanted, op.rounds_each_tile ? ceil_div(op.rows, kMaxRoundings) : 1, op.rows);
}

// No more tiles than `most` rows each would make, as even as they can be.
int64_t evened(const TiledMlp& op, int64_t most) {
  const int64_t even = ceil_div(op.rows, ceil_div(op.rows, most));
  return allowed(op, std::min(round_up(even, kGemmTile), most));
}

}  // namespace

WorkspaceSize TiledMlp::workspace(Backend backend) const {
  if (rows == 0) return {};
  const int64_t wanted =
      tile_rows > 0 ? tile_rows : std::max(kPreferredRows, kPreferredElements / intermediate);
  const size_t least = bytes(*this, allowed(*this, kLeastPiece));
  const size_t preferred = bytes(*this, evened(*this, allowed(*this, wanted)));
  return {least, preferred + preferred_gemm_workspace(backend)};
}

TiledMlp::Tile TiledMlp::take_tile(Workspace& workspace, Backend backend) const {
  const size_t available = bytes_for_pieces(workspace.left(), this->workspace(backend), backend);
  const int64_t fits =
      largest_fitting(allowed(*this, kLeastPiece), allowed(*this, rows),
                      [&](int64_t tile) { return bytes(*this, tile) <= available; });
  return take_rows(*this, workspace, evened(*this, fits));
}

}  // namespace stepfuse
