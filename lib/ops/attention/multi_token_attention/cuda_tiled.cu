// The convolution at stride 1 and dilation 1, which also makes the input's gradient.
#include "ops/attention/multi_token_attention/tiles.cuh"

namespace stepfuse::tiles {
namespace {

// Lays the filter out as floats [group][block of channels][piece], so that a piece is one copy.
struct PackFilter {
  Convolution op;
  Tiling tiling;
  bool flipped;
  float* packed;

  __device__ void operator()(int64_t index) const {
    const PieceShape shape = tiling.shape;
    const auto within = static_cast<int>(index % shape.floats());
    const int64_t piece_index = index / shape.floats();
    const FilterPiece piece = tiling.piece(static_cast<int>(piece_index % tiling.pieces));
    const auto block = static_cast<int>(piece_index / tiling.pieces);
    const int group = block / tiling.channel_blocks;
    const int in_row = within % shape.row_floats();
    const int out = block % tiling.channel_blocks * shape.channels + in_row % shape.channels;
    const int row = piece.tap_row + within / shape.row_floats();
    const int column = piece.tap_column + in_row / shape.channels;
    const bool exists = out < op.output.channels && row < op.vertical.taps && column >= 0 &&
                        column < op.horizontal.taps;
    packed[index] = exists ? op.weight.get(source(group, out, piece.channel, row, column)) : 0;
  }

  __device__ int64_t source(int group, int out, int in, int row, int column) const {
    if (!flipped) return op.weight_index(group, out, in, row, column);
    return reversed(op).weight_index(group, in, out, op.vertical.taps - 1 - row,
                                     op.horizontal.taps - 1 - column);
  }
};

struct Job {
  ConvolutionForward op;
  Tiling tiling;
  const float* packed;
  unsigned tiles_across;
  unsigned tiles_down;
  bool input_is_aligned;
  bool output_is_aligned;
  bool writes_zeros;  // in tiles that are wholly beyond the diagonal
};

// Enough sums that loading and unpacking are a small part of a thread's work.
constexpr int rows_of_thread(int channels) { return channels == 1 ? 4 : 2; }

// Stores those packets of an aligned run that lie within its first `count` elements.
template <class T, class Store>
__device__ __forceinline__ void store_packets(T* run, const cuda::Floats<kRun>& values, int count,
                                              const Store& store) {
  constexpr int kLanes = cuda::kLanes<T>;
  cuda::unrolled<kRun / kLanes>([&](int packet) {
    if (packet * kLanes >= count) return;
    store(
        reinterpret_cast<cuda::Packet*>(run) + packet,
        cuda::pack<T>(cuda::generate<kLanes>([&](int i) { return values[packet * kLanes + i]; })));
  });
}

template <class T>
__device__ __forceinline__ void store_aligned(T* run, const cuda::Floats<kRun>& values, int count) {
  store_packets(run, values, count,
                [](cuda::Packet* to, cuda::Packet from) { cuda::store_packet(to, from); });
}

// Stores a thread's run of a line of `columns` elements. Going through shared memory lets adjacent
// lanes store adjacent elements. The whole warp must call.
template <class T>
__device__ __forceinline__ void store_unaligned(T* line, const cuda::Floats<kRun>& values,
                                                int columns, T* scratch) {
  store_packets(scratch + thread_column(), values, kRun,
                [](cuda::Packet* to, cuda::Packet from) { *to = from; });
  __syncwarp();
  cuda::unrolled<kRun>([&](int i) {
    const int column = threadIdx.x % kThreadsAcross + i * kThreadsAcross;
    if (column < columns) line[column] = scratch[column];
  });
  __syncwarp();
}

// Stores run(r, c) to row r of this thread's and channel c of the block's, or 0 beyond the
// diagonal. `row` and `column` are the tile's. `scratch` is shared memory for a run a thread.
template <class T, int kChannels, class Run>
__device__ __forceinline__ void store_tile(const Job& job, int64_t slab, int first_channel, int row,
                                           int column, T* scratch, const Run& run) {
  constexpr int kRows = rows_of_thread(kChannels);
  const int size = job.op.output.size;
  const int top = row + thread_row() * kRows;
  const int left = column + thread_column();
  T* const origin = job.op.output.plane<T>(slab, first_channel) + int64_t{top} * size + left;
  const auto for_each_run = [&](const auto& store) {
    cuda::unrolled<kChannels>([&](int c) {
      if (c > 0 && first_channel + c >= job.op.output.channels) return;
      cuda::unrolled<kRows>([&](int r) {
        store(origin + (int64_t{c} * size + r) * size, top + r < size ? size - left : 0, r, c);
      });
    });
  };
  const auto masked = [&](int r, int c) {
    const auto values = run(r, c);
    return cuda::generate<kRun>([&](int i) { return left + i <= top + r ? values[i] : 0; });
  };

  if (!job.output_is_aligned) {
    __syncthreads();  // the scratch was in other use
    for_each_run([&](T* to, int /*count*/, int r, int c) {
      store_unaligned(to - thread_column(), masked(r, c), top + r < size ? size - column : 0,
                      scratch + thread_row() * kColumns);
    });
  } else if (column + kColumns <= row) {
    for_each_run([&](T* to, int count, int r, int c) { store_aligned(to, run(r, c), count); });
  } else {
    for_each_run([&](T* to, int count, int r, int c) { store_aligned(to, masked(r, c), count); });
  }
}

template <class T, int kTaps, int kChannels>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    convolve_kernel(const __grid_constant__ Job job) {
  constexpr PieceShape kShape{kTaps, kChannels};
  constexpr int kRowPackets = kShape.row_floats() / 4;
  constexpr int kPiecePackets = kShape.floats() / 4;
  constexpr int kRows = rows_of_thread(kChannels);
  constexpr int kTileRows = kRows * kThreadsDown;
  using Input = InputTile<T, kTaps, kChannels, kTileRows>;
  struct Stage {
    Input input;
    cuda::Packet weights[kPiecePackets];
  };
  __shared__ Stage stages[2];

  // Blocks that read the same input are neighbours, so that the cache serves all but the first.
  const ConvolutionForward& op = job.op;
  unsigned index = blockIdx.x;
  const int block = take_digit(index, job.tiling.channel_blocks);
  const int column = take_digit(index, job.tiles_across) * kColumns;
  const int row = take_digit(index, job.tiles_down) * kTileRows;
  const int64_t slab = index;
  const int first_channel = block * kChannels;
  static_assert(sizeof stages >= kThreads * kRun * sizeof(T));
  const auto store = [&](const auto& run) {
    store_tile<T, kChannels>(job, slab, first_channel, row, column, reinterpret_cast<T*>(stages),
                             run);
  };
  cuda::await_earlier_kernels();
  if (column >= row + kTileRows) {
    if (job.writes_zeros) store([](int /*r*/, int /*c*/) { return cuda::Floats<kRun>{}; });
    return;
  }

  const int group = take_digit(index, op.groups);
  cuda::Floats<kRun> sums[kRows][kChannels] = {};
  const auto* weights =
      reinterpret_cast<const cuda::Packet*>(job.packed) +
      (int64_t{group} * job.tiling.channel_blocks + block) * job.tiling.pieces * kPiecePackets;
  const auto fetch = [&](const FilterPiece& piece, Stage& stage) {
    stage.input.fetch(op, piece, slab, row, column, job.input_is_aligned);
    if (threadIdx.x < kPiecePackets) {
      cuda::copy_async(&stage.weights[threadIdx.x], weights + threadIdx.x);
    }
    weights += kPiecePackets;
  };
  // Each row of input is read once, for all of the thread's rows that it reaches.
  const auto add_piece = [&](const FilterPiece& piece, const Stage& stage) {
    const int tap_rows = Input::tap_rows(op, piece);
#pragma unroll 1
    for (int step = 0; step < kRows + tap_rows - 1; ++step) {
      const auto x = stage.input.window(thread_row() * kRows + step);
      cuda::unrolled<kRows>([&](int r) {
        const int tap_row = step - r;
        if (tap_row < 0 || tap_row >= tap_rows) return;
        cuda::Floats<4> w[kRowPackets];
        cuda::unrolled<kRowPackets>(
            [&](int i) { w[i] = cuda::unpack<float>(stage.weights[tap_row * kRowPackets + i]); });
        cuda::unrolled<kTaps * kChannels>([&](int k) {
          auto& run = sums[r][k % kChannels];
          cuda::unrolled<kRun>([&](int i) { run[i] += w[k / 4][k % 4] * x[i + k / kChannels]; });
        });
      });
    }
  };

  const auto bias = cuda::generate<kChannels>([&](int c) {
    const int channel = min(first_channel + c, op.output.channels - 1);
    return op.bias.get_or(op.bias_index(group, channel), 0);
  });
  pipeline(
      stages, job.tiling.pieces, FilterPiece{0, 0, job.tiling.first_tap_column},
      [&](FilterPiece& piece) { job.tiling.advance(piece, op); }, fetch, add_piece);
  store([&](int r, int c) {
    return cuda::generate<kRun>([&](int i) { return sums[r][c][i] + bias[c]; });
  });
}

}  // namespace

void convolve(CudaCall call, const ConvolutionForward& op, bool flipped) {
  const Tiling tiling(op);
  float* const packed = call.workspace.take<float>(tiling.packed_floats(op));
  cuda::for_each_index(call, tiling.packed_floats(op), PackFilter{op, tiling, flipped, packed});

  const int tile_rows = rows_of_thread(tiling.shape.channels) * kThreadsDown;
  const Job job{.op = op,
                .tiling = tiling,
                .packed = packed,
                .tiles_across = static_cast<unsigned>(ceil_div(op.output.size, kColumns)),
                .tiles_down = static_cast<unsigned>(ceil_div(op.output.size, tile_rows)),
                .input_is_aligned = cuda::is_aligned(op.input.rows),
                .output_is_aligned = cuda::is_aligned(op.output.rows),
                .writes_zeros = !flipped};
  // Below 2^31, as the rows are, for any tensor that fits in memory.
  const auto blocks = static_cast<unsigned>(op.batch * op.groups * tiling.channel_blocks *
                                            job.tiles_down * job.tiles_across);
  dispatch(op.input.rows.dtype, tiling.shape, [&](auto element, auto taps, auto channels) {
    cuda::launch(call, convolve_kernel<decltype(element), taps(), channels()>, {blocks, kThreads},
                 job);
  });
}

}  // namespace stepfuse::tiles
