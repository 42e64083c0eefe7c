// What the tiled kernels share. A block works on 128 columns of a few rows, which it keeps in
// shared memory as they are stored; a thread takes a run of 8 columns in each of its rows.
#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/launch.cuh"
#include "ops/attention/multi_token_attention/tiling.h"

namespace stepfuse::tiles {

inline constexpr int kRun = 8;
inline constexpr int kThreadsAcross = 16;
inline constexpr int kThreadsDown = 8;
inline constexpr int kThreads = kThreadsAcross * kThreadsDown;
inline constexpr int kColumns = kThreadsAcross * kRun;
inline constexpr int kHalo = 8;       // on either side: whole packets, and more than any reach
inline constexpr int kMinBlocks = 4;  // on a multiprocessor, which leaves a thread 128 registers

__device__ __forceinline__ int thread_column() { return threadIdx.x % kThreadsAcross * kRun; }
__device__ __forceinline__ int thread_row() { return threadIdx.x / kThreadsAcross; }

// Removes the innermost coordinate from a flat index, and returns it.
__device__ __forceinline__ int take_digit(unsigned& index, unsigned base) {
  const unsigned digit = index % base;
  index /= base;
  return static_cast<int>(digit);
}

// The same rectangle of kPlanes adjacent planes.
template <class T, int kPlanes, int kHeight, int kWidth>
class Tile {
 public:
  // Starts loading the first `rows` rows of the first `planes` planes, with zeros for whatever they
  // do not hold. `aligned` says that every row starts on a packet at first_column.
  __device__ __forceinline__ void fetch(const T* first_plane, int planes, int size, int first_row,
                                        int first_column, int rows, bool aligned) {
    constexpr int kRowsAtOnce = kThreads / kPackets;
    const int packet = threadIdx.x % kPackets;
    const int top = threadIdx.x / kPackets;
    if (top >= kRowsAtOnce) return;
    const int column = first_column + packet * kLanes;
    const T* const origin = first_plane + int64_t{first_row + top} * size + column;
    const auto source = [&](int plane, int step) {
      return origin + (int64_t{plane} * size + step) * size;
    };

    // Most tiles touch no edge. Testing each of their packets would cost several times the copy.
    if (aligned && planes >= kPlanes && first_column >= 0 &&
        first_column + kWidth <= first_row + 1 && first_row + rows <= size) {
      cuda::unrolled<ceil_div(kHeight, kRowsAtOnce)>([&](int pass) {
        const int step = pass * kRowsAtOnce;
        if (top + step >= rows) return;
        cuda::unrolled<kPlanes>([&](int plane) {
          cuda::copy_async(&packets_[plane][top + step][packet], source(plane, step));
        });
      });
      return;
    }
#pragma unroll 1
    for (int step = 0; top + step < rows; step += kRowsAtOnce) {
      const int row = first_row + top + step;
      const int visible = row < size ? min(row + 1 - column, kLanes) : 0;
      cuda::unrolled<kPlanes>([&](int plane) {
        if (plane >= planes) return;
        fetch_edge(packets_[plane][top + step][packet], source(plane, step), -column, visible,
                   aligned);
      });
    }
  }

  // kCount elements of a row, from kOffset after the start of this thread's run.
  template <int kOffset, int kCount>
  __device__ __forceinline__ cuda::Floats<kCount> read(int plane, int row) const {
    constexpr int kSkipped = kOffset % kLanes;
    const cuda::Packet* const first =
        &packets_[plane][row][thread_column() / kLanes + kOffset / kLanes];
    std::array<cuda::Floats<kLanes>, ceil_div(kSkipped + kCount, kLanes)> parts;
    cuda::unrolled<ceil_div(kSkipped + kCount, kLanes)>(
        [&](int i) { parts[i] = cuda::unpack<T>(first[i]); });
    return cuda::generate<kCount>(
        [&](int i) { return parts[(kSkipped + i) / kLanes][(kSkipped + i) % kLanes]; });
  }

 private:
  static constexpr int kLanes = cuda::kLanes<T>;
  static constexpr int kPackets = kWidth / kLanes;

  // Loads the elements of a packet from `first` to before `end`, and zeros for the others.
  __device__ __forceinline__ static void fetch_edge(cuda::Packet& to, const T* from, int first,
                                                    int end, bool aligned) {
    if (aligned && first <= 0 && end > 0) return cuda::copy_async(&to, from, end * sizeof(T));
    std::array<T, kLanes> values{};
    if (!aligned) {
      cuda::unrolled<kLanes>([&](int i) {
        if (first <= i && i < end) values[i] = from[i];
      });
    }
    to = bit_cast<cuda::Packet>(values);
  }

  cuda::Packet packets_[kPlanes][kHeight][kPackets];
};

// The input that one piece of the filter reads for kRows rows of output.
template <class T, int kTaps, int kChannels, int kRows>
class InputTile {
  static constexpr PieceShape kShape{kTaps, kChannels};
  static constexpr int kHeight = kShape.height();
  static constexpr int kReach = kShape.reach();

 public:
  // How many of the piece's rows lie in the filter.
  __device__ __forceinline__ static int tap_rows(const Convolution& op, const FilterPiece& piece) {
    return min(kHeight, op.vertical.taps - piece.tap_row);
  }

  // `row` and `column` are those of the first output.
  __device__ __forceinline__ void fetch(const Convolution& op, const FilterPiece& piece,
                                        int64_t slab, int row, int column, bool rows_are_aligned) {
    const int first_column = column + piece.tap_column - op.horizontal.padding + kReach - kHalo;
    tile_.fetch(op.input.plane<T>(slab, piece.channel), 1, op.input.size,
                row + piece.tap_row - op.vertical.padding, first_column,
                kRows + tap_rows(op, piece) - 1,
                rows_are_aligned && first_column % cuda::kLanes<T> == 0);
  }

  // Element i + tap is what a tap reads for element i of this thread's run.
  __device__ __forceinline__ auto window(int row) const {
    return tile_.template read<kHalo - kReach, kRun + kTaps - 1>(0, row);
  }

 private:
  Tile<T, 1, kRows + kHeight - 1, kColumns + 2 * kHalo> tile_;
};

// Calls use(item, stage) for `count` items, each while fetch(next item, other stage) is in flight.
template <class Stage, class Item, class Advance, class Fetch, class Use>
__device__ __forceinline__ void pipeline(Stage (&stages)[2], int count, Item next,
                                         const Advance& advance, const Fetch& fetch,
                                         const Use& use) {
  Item current = next;
#pragma unroll 1
  for (int step = 0; step <= count; ++step) {
    if (step > 0) {
      // One stage has now arrived, and every thread has finished with the other.
      cuda::await_copies();
      __syncthreads();
    }
    if (step < count) fetch(next, stages[step % 2]);
    cuda::end_copy_batch();
    if (step > 0) use(current, stages[(step + 1) % 2]);
    current = next;
    advance(next);
  }
}

// Calls body(T{}, width, channels), the last two as integral constants.
template <class Body>
void dispatch(DType dtype, PieceShape shape, const Body& body) {
  const auto with_width = [&](auto width) {
    if (shape.width != width) return;
    dispatch_float(dtype, [&](auto element) {
      if (shape.channels == 1) return body(element, width, std::integral_constant<int, 1>{});
      body(element, width, std::integral_constant<int, PieceShape::kChannelBlock>{});
    });
  };
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    (with_width(std::integral_constant<int, PieceShape::kWidths[kIndex]>{}), ...);
  }
  (std::make_index_sequence<PieceShape::kWidths.size()>{});
}

// A convolution that Tiling serves. `flipped` says that it is the reverse of the weight's own, so
// the input's gradient, of which tiles wholly beyond the diagonal are not written.
void convolve(CudaCall call, const ConvolutionForward& op, bool flipped);

// Fills up to `most_rows` rows of partial sums for both gradients, and returns how many. Needs
// dweight, and a convolution that Tiling serves.
int64_t sum_filter_gradients(const CudaCall& call, const FilterGradients& op, float* partials,
                             int64_t most_rows);

}  // namespace stepfuse::tiles
