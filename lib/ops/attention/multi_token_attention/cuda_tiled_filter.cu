// The filter's gradients at stride 1 and dilation 1. A block keeps the sums of one piece in
// registers while it walks its share of the tiles that touch the lower triangle.
#include "cuda/reduce.cuh"
#include "cuda/scratch.h"
#include "ops/attention/multi_token_attention/tiles.cuh"

namespace stepfuse::tiles {
namespace {

struct Job {
  FilterGradients op;
  Tiling tiling;
  float* partials;
  bool input_is_aligned;
  bool dy_is_aligned;
};

// As many as leave the sums their registers, and two stages of fp32 within 48 KiB.
constexpr int rows_of_thread(int channels) { return channels == 1 ? 2 : 1; }

// Visits the squares of kColumns on and below the diagonal, a band of them at a time, and within a
// square goes down its tiles.
template <int kTileRows>
struct Walk {
  static constexpr int kTilesOfSquare = kColumns / kTileRows;

  int sample;
  int row;
  int column;

  static constexpr int64_t tiles_of_sample(int size) {
    const int64_t bands = ceil_div(size, kColumns);
    return bands * (bands + 1) / 2 * kTilesOfSquare;
  }

  __device__ static Walk at(int64_t tile, int size) {
    const int64_t in_sample = tile % tiles_of_sample(size);
    auto square = static_cast<int>(in_sample / kTilesOfSquare);
    int band = 0;
    while (square > band) square -= ++band;
    return {static_cast<int>(tile / tiles_of_sample(size)),
            band * kColumns + static_cast<int>(in_sample % kTilesOfSquare) * kTileRows,
            square * kColumns};
  }

  __device__ void advance(int size) {
    row += kTileRows;
    if (row % kColumns != 0) return;
    column += kColumns;
    if (column < row) {
      row -= kColumns;
    } else {
      *this = row < size ? Walk{sample, row, 0} : Walk{sample + 1, 0, 0};
    }
  }
};

// blockIdx.x picks the piece, so that blocks that read the same tiles run together, and blockIdx.y
// the share of the tiles and the row of partial sums.
template <class T, int kTaps, int kChannels>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    filter_kernel(const __grid_constant__ Job job) {
  constexpr int kHeight = PieceShape{kTaps, kChannels}.height();
  constexpr int kWeights = kHeight * kTaps * kChannels;
  constexpr int kSums = kWeights + kChannels;  // then the biases'
  constexpr int kRows = rows_of_thread(kChannels);
  constexpr int kTileRows = kRows * kThreadsDown;
  constexpr int kWarps = kThreads / cuda::kWarp;
  static_assert(kSums <= kThreads);
  using Input = InputTile<T, kTaps, kChannels, kTileRows>;
  using Place = Walk<kTileRows>;
  struct Stage {
    Input input;
    Tile<T, kChannels, kTileRows, kColumns> dy;
  };
  __shared__ Stage stages[2];
  __shared__ float warp_sums[kWarps][kSums];

  const FilterGradients& op = job.op;
  const int size = op.output.size;
  const int piece_index = blockIdx.x % job.tiling.pieces;
  const int block = blockIdx.x / job.tiling.pieces;
  const int group = block / job.tiling.channel_blocks;
  const int first_channel = block % job.tiling.channel_blocks * kChannels;
  const FilterPiece piece = job.tiling.piece(piece_index);
  const int tap_rows = Input::tap_rows(op, piece);
  // In a short piece, branching round rows that are never stored costs more than summing them.
  const int summed_rows = kHeight > 3 ? tap_rows : kHeight;
  const bool sums_bias = op.dbias && piece_index == 0;
  const int64_t tiles = op.batch * Place::tiles_of_sample(size);
  const int64_t first = tiles * blockIdx.y / gridDim.y;
  const int64_t end = tiles * (blockIdx.y + 1) / gridDim.y;
  cuda::await_earlier_kernels();

  cuda::Floats<kSums> sums{};
  const auto fetch = [&](const Place& at, Stage& stage) {
    const int64_t slab = int64_t{at.sample} * op.groups + group;
    stage.input.fetch(op, piece, slab, at.row, at.column, job.input_is_aligned);
    // The sums of channels past the group's last are never stored.
    const int channels = kChannels == 1 ? 1 : op.output.channels - first_channel;
    stage.dy.fetch(op.output.plane<T>(slab, first_channel), channels, size, at.row, at.column,
                   kTileRows, job.dy_is_aligned);
  };
  const auto add_tile = [&](const Place& /*at*/, const Stage& stage) {
    const int top = thread_row() * kRows;
    cuda::Floats<kRun> dy[kRows][kChannels];
    cuda::unrolled<kRows * kChannels>([&](int k) {
      dy[k / kChannels][k % kChannels] =
          stage.dy.template read<0, kRun>(k % kChannels, top + k / kChannels);
    });
    if (sums_bias) {
      cuda::unrolled<kRows * kChannels>([&](int k) {
        const auto& run = dy[k / kChannels][k % kChannels];
        cuda::unrolled<kRun>([&](int i) { sums[kWeights + k % kChannels] += run[i]; });
      });
    }
    cuda::unrolled<kRows + kHeight - 1>([&](int step) {
      if (step >= kRows + summed_rows - 1) return;
      const auto x = stage.input.window(top + step);
      cuda::unrolled<kRows>([&](int r) {
        const int tap_row = step - r;
        if (tap_row < 0 || tap_row >= kHeight || tap_row >= summed_rows) return;
        cuda::unrolled<kRun>([&](int i) {
          cuda::unrolled<kTaps * kChannels>([&](int k) {
            sums[tap_row * kTaps * kChannels + k] += dy[r][k % kChannels][i] * x[i + k / kChannels];
          });
        });
      });
    });
  };
  pipeline(
      stages, static_cast<int>(end - first), Place::at(first, size),
      [&](Place& at) { at.advance(size); }, fetch, add_tile);

  cuda::unrolled<kSums>([&](int i) {
    const float sum = cuda::reduce_lanes(sums[i], cuda::kWarp, cuda::Add{});
    if (threadIdx.x % cuda::kWarp == 0) warp_sums[threadIdx.x / cuda::kWarp][i] = sum;
  });
  __syncthreads();
  const int i = threadIdx.x;
  const int out = first_channel + i % kChannels;
  if (i >= kSums || out >= op.output.channels) return;
  float sum = 0;
  cuda::unrolled<kWarps>([&](int warp) { sum += warp_sums[warp][i]; });
  float* const partials = job.partials + blockIdx.y * op.sum_count();
  const int tap_row = i / kChannels / kTaps;
  const int tap_column = piece.tap_column + i / kChannels % kTaps;
  if (i >= kWeights) {
    if (sums_bias) partials[op.first_bias() + op.bias_index(group, out)] = sum;
  } else if (tap_row < tap_rows && tap_column >= 0 && tap_column < op.horizontal.taps) {
    partials[op.weight_index(group, out, piece.channel, piece.tap_row + tap_row, tap_column)] = sum;
  }
}

}  // namespace

int64_t sum_filter_gradients(const CudaCall& call, const FilterGradients& op, float* partials,
                             int64_t most_rows) {
  const Job job{op, Tiling(op), partials, cuda::is_aligned(op.input.rows),
                cuda::is_aligned(op.output.rows)};
  const int64_t pieces = int64_t{op.groups} * job.tiling.channel_blocks * job.tiling.pieces;
  int64_t rows = 0;
  dispatch(op.input.rows.dtype, job.tiling.shape, [&](auto element, auto taps, auto channels) {
    const auto kernel = filter_kernel<decltype(element), taps(), channels()>;
    // Whole waves of blocks, and enough of them to keep each fp32 sum short.
    const int64_t resident = cuda::resident_count(call, kernel, {1, kThreads});
    rows = std::min(round_up(cuda::kLeastPartialRows * pieces, resident) / pieces, most_rows);
    cuda::launch(call, kernel, {dim3(pieces, rows), kThreads}, job);
  });
  return rows;
}

}  // namespace stepfuse::tiles
