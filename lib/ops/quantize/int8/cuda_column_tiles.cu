// Quantising columns on any GPU. A block transposes a tile of one run of rows into shared memory,
// and its warps rotate the tile's columns. If there are more runs, a first launch finds the scales
// and a second reads the tiles again.
#include "ops/quantize/int8/columns.cuh"
#include "ops/quantize/int8/steps.h"

namespace stepfuse {
namespace {

using cuda::Held;
using cuda::kHeld;
using cuda::kWarp;
using cuda::Packet;
using cuda::unrolled;

constexpr int kThreads = 256;
constexpr int kRunPackets = kRotatedRun / kHeld;

enum class Pass : uint8_t { kBoth, kMeasure, kQuantize };

template <class Reader>
class Tile {
 public:
  static constexpr int kColumns = Reader::kResults == 1 ? 64 : 32;

  // A thread reads 8 columns of as many rows as its registers allow.
  __device__ __forceinline__ void read(const Reader& reader, int top, int left) {
    constexpr int kRows = Reader::kLoads == 1 ? 8 : Reader::kLoads == 2 ? 4 : 2;
    using Word =
        std::conditional_t<kRows == 8, uint4, std::conditional_t<kRows == 4, uint2, uint32_t>>;
    const int first = threadIdx.x % kAcross * kHeld;
#pragma unroll 1
    for (unsigned row = threadIdx.x / kAcross * kRows; row < kRotatedRun;
         row += kThreads / kAcross * kRows) {
      const auto loaded = reader.template load<kRows, 1, 0>(top + row, left + first);
      std::array<std::array<Packet, Reader::kResults>, kRows> values;
      unrolled<kRows>([&](int i) { values[i] = reader.results(loaded[i]); });
      unrolled<Reader::kResults * kHeld>([&](int i) {
        const int result = i / kHeld;
        std::array<uint32_t, kRows / 2> pairs;
        unrolled<kRows / 2>([&](int j) {
          pairs[j] = cuda::pair_down(values[2 * j][result], values[2 * j + 1][result], i % kHeld);
        });
        Packet* const packet = &at(result, first, row / kHeld) + i % kHeld * kRunPackets;
        reinterpret_cast<Word*>(packet)[row % kHeld / kRows] = bit_cast<Word>(pairs);
      });
    }
  }

  // Swizzled, so that the threads along a row write to different banks.
  __device__ __forceinline__ Packet& at(int result, unsigned column, unsigned packet) {
    return packets_[result][column][packet ^ column / kHeld * (8 / kAcross)];
  }

 private:
  static constexpr int kAcross = kColumns / kHeld;

  Packet packets_[Reader::kResults][kColumns][kRunPackets];
};

template <class Reader>
__global__ void __launch_bounds__(kThreads, 4)
    tiles_kernel(const __grid_constant__ Reader reader,
                 const __grid_constant__ cuda::ColumnOutputs<Reader> out, Pass pass) {
  constexpr int kWarpColumns = Tile<Reader>::kColumns * kWarp / kThreads;
  __shared__ Tile<Reader> tile;
  const unsigned across = ceil_div(out.width, Tile<Reader>::kColumns);
  const int top = blockIdx.x / across * kRotatedRun;
  const int left = blockIdx.x % across * Tile<Reader>::kColumns;
  const cuda::Rotator rotate;
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  tile.read(reader, top, left);
  __syncthreads();

  // The warp's first lanes each look after one column's scale.
  const int lane = threadIdx.x % kWarp;
  const int first = threadIdx.x / kWarp * kWarpColumns;
  const int columns = min(kWarpColumns, out.width - left - first);
#pragma unroll 1
  for (int result = 0; result < out.results; ++result) {
    const auto rotated = [&](int i) {
      return rotate((&tile.at(result, first, cuda::place_in_run()))[i * kRunPackets]);
    };
    unsigned* const in_memory = out.scratch.maxima + result * out.width + left + first + lane;
    unsigned amax = 0;
    if (pass != Pass::kQuantize) {
      unrolled<kWarpColumns>([&](int i) {
        const unsigned largest = cuda::warp_maximum(cuda::largest_magnitude(rotated(i)));
        if (lane == i) amax = largest;
      });
    }
    if (pass == Pass::kMeasure) {
      if (lane < columns) atomicMax(in_memory, amax);
      continue;
    }
    if (pass == Pass::kQuantize && lane < columns) amax = *in_memory;
    const float scale = int8_scale(__uint_as_float(amax));
    if (top == 0 && lane < columns) out.store_scale(result, left + first + lane, scale);

    const Rows& q = out.operands[result].q;
    if (!q) continue;
    int8_t* const to = q.pointer<int8_t>(left + first) + top + cuda::place_in_run() * kHeld;
    unrolled<kWarpColumns>([&](int i) {
      const float reciprocal = __shfl_sync(cuda::kWholeWarp, fast_reciprocal(scale), i);
      const uint2 bytes = cuda::quantized(rotated(i), reciprocal);
      if (i < columns) *reinterpret_cast<uint2*>(to + i * q.stride) = bytes;
    });
  }
}

// Returns whether it has also made the last result.
template <class Formula, class Reader>
bool quantize_in_tiles(const CudaCall& call, const QuantizeColumns<Formula>& op,
                       const Reader& reader) {
  const cuda::ColumnOutputs<Reader> out(call.workspace, op, reader);
  const auto launch = [&](Pass pass, int64_t runs) {
    const int64_t tiles = runs * ceil_div(out.width, Tile<Reader>::kColumns);
    cuda::launch(call, tiles_kernel<Reader>, {static_cast<unsigned>(tiles), kThreads}, reader, out,
                 pass);
  };
  if (const int64_t runs = ceil_div(op.source.rows, kRotatedRun); runs == 1) {
    launch(Pass::kBoth, runs);
  } else {
    fill_values(call, {out.scratch.maxima, DType::kF32}, int64_t{out.results} * out.width, 0);
    launch(Pass::kMeasure, runs);
    // The first run's blocks write the scales, which may be all that is wanted.
    launch(Pass::kQuantize, op.out || op.last_result ? runs : 1);
  }
  return out.results > Reader::kParts;
}

}  // namespace

template <class Formula>
void quantize(CudaCall call, const QuantizeColumns<Formula>& op) {
  if (cuda::quantize_in_strips(call, op)) return;
  [[maybe_unused]] bool made_last = false;
  cuda::dispatch_reader(op.source, /*allows_packets=*/true, [&](const auto& reader) {
    made_last = quantize_in_tiles(call, op, reader);
  });
  if constexpr (Formula::kResults > Formula::kParts) {
    if (op.last_result && !made_last) quantize(call, last_result_of(op));
  }
}

STEPFUSE_FOR_EACH_FORMULA(CudaCall, QuantizeColumns);

}  // namespace stepfuse
