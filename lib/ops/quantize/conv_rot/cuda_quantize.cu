// A block holds one or more whole rows in its registers while it finds their scales. A row too wide
// for that is rotated twice, a tile at a time.
#include "cuda/async_copy.cuh"
#include "cuda/reduce.cuh"
#include "ops/quantize/conv_rot/quad.cuh"

namespace stepfuse {
namespace {

using cuda::kPieceColumns;
using cuda::kQuad;
using cuda::kQuarterColumns;
using cuda::Packet;
using cuda::Quarter;
using cuda::Steps;
using cuda::unrolled;

constexpr int kMaxThreads = 256;
constexpr int kMaxQuads = kMaxThreads / kQuad;
constexpr int kPackets = kQuarterColumns / cuda::kLanes<BF16>;  // of a lane, in 16 bits

struct Job {
  ConvRotQuantize op;
  int runs;       // in a row
  int row_quads;  // that share a row
  int block_rows;
  bool aligned;
};

// A thread's place. Spare threads repeat another's work, since shuffles need whole warps.
struct Seat {
  int team;  // the row's number within the block
  int quad;  // within the row
  bool spare;

  __device__ explicit Seat(const Job& job)
      : team(threadIdx.x / kQuad / job.row_quads),
        quad(threadIdx.x / kQuad - team * job.row_quads),
        spare(team >= job.block_rows) {
    if (spare) team = 0;
  }

  __device__ int64_t row(const Job& job, int64_t first_row) const {
    return min(first_row + team, job.op.rows - 1);
  }
  __device__ bool stores(const Job& job, int64_t first_row) const {
    return !spare && first_row + team < job.op.rows;
  }
};

// The largest of the threads' magnitudes in each of a block's rows, whose bits order as they do. A
// barrier goes between clearing and offering, and between offering and reading.
class RowMaxima {
 public:
  __device__ void clear() {
    if (cuda::quad_lane() == 0) cells_[threadIdx.x / kQuad] = 0;
  }
  __device__ void offer(const Seat& seat, float value) {
    value = cuda::reduce_lanes(value, kQuad, [](float a, float b) { return fmaxf(a, b); });
    if (cuda::quad_lane() == 0) atomicMax(&cells_[seat.team], __float_as_uint(value));
  }
  __device__ float of_row(const Seat& seat) const { return __uint_as_float(cells_[seat.team]); }

 private:
  unsigned cells_[kMaxQuads];
};

template <class T, class Load>
__device__ __forceinline__ Quarter load_quarter(const Load& packet_at) {
  Quarter v;
  unrolled<kQuarterColumns / cuda::kLanes<T>>([&](int packet) {
    const auto values = cuda::unpack<T>(packet_at(packet));
    unrolled<cuda::kLanes<T>>([&](int i) { v[packet * cuda::kLanes<T> + i] = values[i]; });
  });
  return v;
}

// quantize takes two values to two integers, which are saturated here.
template <class Quantize>
__device__ __forceinline__ void store_run(int8_t* run, bool aligned, const Quarter& v,
                                          const Quantize& quantize) {
  unrolled<kQuad>([&](int piece) {
    std::array<uint32_t, 4> words{};
    unrolled<kPieceColumns / 2>([&](int step) {
      const int pair = kPieceColumns / 2 - 1 - step;  // each pair pushes the later one up
      const int i = piece * kPieceColumns + 2 * pair;
      const int2 q = quantize(v[i], v[i + 1]);
      asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(words[pair / 2]) : "r"(q.y), "r"(q.x));
    });
    cuda::store_packet(run + piece * kQuarterColumns + cuda::quad_lane() * kPieceColumns,
                       bit_cast<Packet>(words), aligned);
  });
}

template <class T>
__device__ __forceinline__ auto literal_quantizer(float scale, float factor = 1) {
  return [=](float first, float second) {
    return int2{__float2int_rn(quantization_ratio<T>(first * factor, scale)),
                __float2int_rn(quantization_ratio<T>(second * factor, scale))};
  };
}

// The definition as it is written, for any rows at all.
template <class T>
__device__ __noinline__ void quantize_literally(const Job& job, int64_t first_row) {
  __shared__ RowMaxima maxima;
  const Seat seat(job);
  const int64_t row = seat.row(job, first_row);
  const bool stores = seat.stores(job, first_row);
  const int tiles = ceil_div(job.runs, job.row_quads);
  maxima.clear();
  __syncthreads();
  Quarter v;
  float amax = 0;
  float scale = 0;
  // Out through the tiles for the scale, and back for the values. The last is still at hand.
#pragma unroll 1
  for (int step = 1 - tiles; step < tiles; ++step) {
    const int run = (tiles - 1 - abs(step)) * job.row_quads + seat.quad;
    const int column = min(run, job.runs - 1) * kRotatedRun;
    const T* x = job.op.x.pointer<T>(row) + column + cuda::quad_lane() * kQuarterColumns;
    v = load_quarter<T>(
        [&](int packet) { return cuda::load_packet(x + packet * cuda::kLanes<T>, job.aligned); });
    cuda::rotate_run<Steps::kLiteral>(v);
    if (step <= 0) unrolled<kQuarterColumns>([&](int i) { amax = fmaxf(amax, fabsf(v[i])); });
    if (step == 0) {
      maxima.offer(seat, amax);
      __syncthreads();
      scale = quantization_scale<T>(maxima.of_row(seat));
    }
    if (step < 0 || !stores || run >= job.runs) continue;
    store_run(job.op.q.pointer<int8_t>(row) + column, job.aligned, v, literal_quantizer<T>(scale));
  }
  if (stores && seat.quad == 0 && cuda::quad_lane() == 0) job.op.scale.at<float>(row) = scale;
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads, 2) literal_kernel(const __grid_constant__ Job job) {
  cuda::await_earlier_kernels();
  quantize_literally<T>(job, int64_t{blockIdx.x} * job.block_rows);
}

template <class T>
__device__ __forceinline__ auto unhalved_quantizer(float scale) {
  if constexpr (std::is_same_v<T, BF16>) {
    // Two at a time, in BF16 itself. For every two mantissas, this product with a reciprocal in two
    // parts rounds as the quotient does. The factor, a power of two, commutes with the roundings.
    const float reciprocal = __frcp_rn(widen(narrow<T>(scale))) * cuda::unhalved_factor();
    const __nv_bfloat162 high = __float2bfloat162_rn(reciprocal);
    const __nv_bfloat162 low = __float2bfloat162_rn(reciprocal - __low2float(high));
    return [=](float first, float second) {
      const __nv_bfloat162 values = __floats2bfloat162_rn(first, second);
      const __nv_bfloat162 ratios = __hfma2(values, high, __hmul2_rn(values, low));
      const auto wide = cuda::unpack<BF16, 2>({bit_cast<uint32_t>(ratios)});
      return int2{__float2int_rn(wide[0]), __float2int_rn(wide[1])};
    };
  } else {
    return literal_quantizer<T>(scale, cuda::unhalved_factor());
  }
}

// For aligned 16-bit rows that a block holds, in which no half can underflow. Blocks loop, loading
// their next rows while they work, because the arithmetic takes nearly as long as the memory does.
template <class T>
__global__ void __launch_bounds__(kMaxThreads, 2) unhalved_kernel(const __grid_constant__ Job job) {
  // A quad loads adjacent packets, and each lane then reads its own, with no bank conflict.
  extern __shared__ Packet staged[][kPackets + 1];
  __shared__ RowMaxima maxima[3];
  cuda::await_earlier_kernels();
  const Seat seat(job);
  const int lane = cuda::quad_lane();
  const int column = seat.quad * kRotatedRun;
  const auto request = [&](int64_t first_row) {
    if (first_row >= job.op.rows) return;
    const auto* run =
        reinterpret_cast<const Packet*>(job.op.x.pointer<T>(seat.row(job, first_row)) + column);
    auto* const quad_cells = staged + threadIdx.x - lane;
    unrolled<kPackets>([&](int i) {
      const int first = i * kQuad;
      cuda::copy_async(&quad_cells[first / kPackets][first % kPackets + lane], run + first + lane);
    });
    cuda::end_copy_batch();
  };

  const int64_t step = int64_t{gridDim.x} * job.block_rows;
  int64_t first_row = int64_t{blockIdx.x} * job.block_rows;
  request(first_row);
  maxima[0].clear();
  __syncthreads();
  for (int turn = 0; first_row < job.op.rows; first_row += step, turn = (turn + 1) % 3) {
    cuda::await_copies();
    __syncwarp();
    Quarter v = load_quarter<T>([&](int packet) { return staged[threadIdx.x][packet]; });
    __syncwarp();
    request(first_row + step);

    cuda::rotate_run<Steps::kUnhalved>(v);
    float amax = 0;
    unrolled<kQuarterColumns>([&](int i) { amax = cuda::MaxOrNaN{}(amax, fabsf(v[i])); });
    maxima[turn].offer(seat, amax);
    maxima[(turn + 1) % 3].clear();
    // An overflow on the way always shows in a result. The bound keeps the reciprocal normal, too.
    if (__syncthreads_or(!(amax < 0x1p100F))) {
      quantize_literally<T>(job, first_row);
      continue;
    }
    const float scale = quantization_scale<T>(maxima[turn].of_row(seat) / 16);
    if (!seat.stores(job, first_row)) continue;
    const int64_t row = first_row + seat.team;
    if (column == 0 && lane == 0) job.op.scale.at<float>(row) = scale;
    store_run(job.op.q.pointer<int8_t>(row) + column, true, v, unhalved_quantizer<T>(scale));
  }
}

}  // namespace

void run(CudaCall call, const ConvRotQuantize& op) {
  if (op.rows == 0) return;
  if (op.width == 0) {
    const Values scale = op.scale;
    return cuda::for_each_index(call, op.rows, [=] __device__(int64_t row) {
      scale.at<float>(row) = quantization_scale<float>(0);
    });
  }
  const auto runs = static_cast<int>(op.width / kRotatedRun);
  const int row_quads = ceil_div(runs, ceil_div(runs, kMaxQuads));
  const Job job{op, runs, row_quads, kMaxQuads / row_quads, cuda::all_aligned(op.x, op.q)};
  cuda::LaunchShape shape{
      static_cast<unsigned>(ceil_div(op.rows, job.block_rows)),
      static_cast<unsigned>(round_up(job.block_rows * row_quads * kQuad, cuda::kWarp))};
  dispatch_float(op.x.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2) {
      if (job.aligned && row_quads == runs) {
        shape.shared_bytes = shape.block.x * (kPackets + 1) * sizeof(Packet);
        const int64_t resident = cuda::resident_count(call, unhalved_kernel<T>, shape);
        shape.grid.x = std::min<int64_t>(shape.grid.x, resident);
        return cuda::launch(call, unhalved_kernel<T>, shape, job);
      }
    }
    cuda::launch(call, literal_kernel<T>, shape, job);
  });
}

}  // namespace stepfuse
