// A team of warps holds a row in its registers while it finds the scale. A row too wide for that is
// read twice, a tile at a time.
#include <cstdlib>

#include "ops/quantize/int8/readers.cuh"

namespace stepfuse {
namespace {

using cuda::Held;
using cuda::kHeld;
using cuda::kWarp;
using cuda::Packet;
using cuda::unrolled;

constexpr int kMaxWarps = 32;
constexpr int kLeastWarps = 4;

// As many runs as let a thread keep within 64 registers.
template <class Reader>
constexpr int kWarpRuns = sizeof(typename Reader::Loaded) < 2 * sizeof(Packet) ? 8 : 4;

template <class Reader>
struct RowsJob {
  Reader reader;
  Int8Rows out;
  Values column_factor;
  bool divides;
  int runs;  // of each part
  int team_warps;
  int tiles;
  int rows_ahead;  // that are brought into the L2 cache
};

template <class Reader>
using HeldRuns = std::array<std::array<Packet, Reader::kParts>, kWarpRuns<Reader>>;

// `column` is the lane's, in the first of its warp's adjacent runs.
template <class Reader>
__device__ __forceinline__ HeldRuns<Reader> read_runs(const RowsJob<Reader>& job, int64_t row,
                                                      int column) {
  const Reader& reader = job.reader;
  const auto loaded = reader.template load<kWarpRuns<Reader>, 0, kRotatedRun>(row, column);
  HeldRuns<Reader> runs;
  unrolled<kWarpRuns<Reader>>([&](int i) {
    const auto results = reader.results(loaded[i]);
    unrolled<Reader::kParts>([&](int part) { runs[i][part] = results[part]; });
  });
  if (!job.column_factor) return runs;
  unrolled<kWarpRuns<Reader>>([&](int i) {
    // Zeros beyond the row may take any column's factor.
    const int within = min(column + i * kRotatedRun, (reader.width() - 1) / kHeld * kHeld);
    unrolled<Reader::kParts>([&](int part) {
      Held factors = reader.factors(job.column_factor, part * reader.width() + within);
      if (job.divides) unrolled<kHeld>([&](int j) { factors[j] = fast_reciprocal(factors[j]); });
      const Held values = cuda::unpack<BF16>(runs[i][part]);
      runs[i][part] =
          cuda::pack<BF16>(cuda::generate<kHeld>([&](int j) { return values[j] * factors[j]; }));
    });
  });
  return runs;
}

template <class Reader>
__global__ void __launch_bounds__(kMaxWarps* kWarp)
    rows_kernel(const __grid_constant__ RowsJob<Reader> job) {
  __shared__ unsigned maxima[kMaxWarps];
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.y * job.team_warps + threadIdx.x / kWarp;
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const bool is_row = row < job.reader.source.rows;
  constexpr int kWarpColumns = kWarpRuns<Reader> * kRotatedRun;
  const int padded_width = job.runs * kRotatedRun;
  const cuda::Rotator rotate;
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();

  if (job.rows_ahead > 0) {
    constexpr int kLine = Reader::kLineColumns;
    for (int column = threadIdx.x * kLine; column < padded_width; column += blockDim.x * kLine)
      job.reader.prefetch(row + job.rows_ahead, column);
  }

  float amax = 0;
  float reciprocal = 0;
  // Out through the tiles for the scale, and back for the values. The last is still at hand.
#pragma unroll 1
  for (int turn = 1 - job.tiles; turn < job.tiles; ++turn) {
    const int tile = job.tiles - 1 - abs(turn);
    const int first = (tile * job.team_warps + threadIdx.x / kWarp) * kWarpColumns;
    const int column = first + cuda::place_in_run() * kHeld;
    const HeldRuns<Reader> runs = read_runs(job, is_row ? row : 0, column);
    const auto for_each_run = [&](const auto& body) {
      unrolled<kWarpRuns<Reader>>([&](int i) {
        if (first + i * kRotatedRun >= padded_width) return;
        unrolled<Reader::kParts>([&](int part) {
          body(rotate(runs[i][part]), part * padded_width + column + i * kRotatedRun);
        });
      });
    };

    if (turn <= 0)
      for_each_run([&](const Held& v, int) { amax = cuda::largest_magnitude(v, amax); });
    if (turn == 0) {
      const unsigned own = cuda::warp_maximum(amax);
      if (lane == 0) maxima[warp] = own;
      __syncthreads();
      const unsigned theirs =
          lane < job.team_warps ? maxima[threadIdx.y * job.team_warps + lane] : 0;
      const float scale = int8_scale(__uint_as_float(__reduce_max_sync(cuda::kWholeWarp, theirs)));
      if (!is_row) return;
      if (threadIdx.x == 0) job.out.scale.template at<float>(row) = scale;
      reciprocal = __frcp_rn(scale);
    }
    if (turn < 0) continue;
    int8_t* const q = job.out.q.template pointer<int8_t>(row);
    for_each_run(
        [&](const Held& v, int at) { *reinterpret_cast<uint2*>(q + at) = cuda::quantized(v, reciprocal); });
  }
}

constexpr int kNormWarps = 4;  // which share a row

__global__ void __launch_bounds__(kNormWarps* kWarp)
    rms_kernel(const __grid_constant__ ReciprocalRms op, bool in_packets) {
  __shared__ float parts[kNormWarps];
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const Values x = op.x[blockIdx.x];
  const int width = op.width;
  float squares = 0;
  if (in_packets) {
#pragma unroll 4
    for (int first = threadIdx.x * kHeld; first < width; first += kNormWarps * kWarp * kHeld) {
      const Held values = cuda::AnyPacket<kHeld>::load_floats(x.from(first));
      unrolled<kHeld>([&](int i) { squares += values[i] * values[i]; });
    }
  } else {
    for (int i = threadIdx.x; i < width; i += kNormWarps * kWarp) squares += x.get(i) * x.get(i);
  }
  squares = cuda::sum_block(squares, parts);
  if (threadIdx.x == 0) op.rstd.set(blockIdx.x, rsqrtf(squares / width + op.eps));
}

}  // namespace

template <class Formula>
void quantize(CudaCall call, const QuantizeRows<Formula>& op) {
  const bool runs_keep_to_parts = Formula::kParts == 1 || op.source.part_width % kRotatedRun == 0;
  const bool allows_packets = runs_keep_to_parts && cuda::is_aligned(op.column_factor);
  cuda::dispatch_reader(op.source, allows_packets, [&]<class Reader>(const Reader& reader) {
    const int runs = ceil_div(reader.width(), kRotatedRun);
    const int tiles = ceil_div(runs, kMaxWarps * kWarpRuns<Reader>);
    const int team_warps = ceil_div(runs, tiles * kWarpRuns<Reader>);
    const unsigned teams =
        ceil_div(getenv("SF_WARPS") ? atoi(getenv("SF_WARPS")) : kLeastWarps, team_warps);
    cuda::launch(
        call, rows_kernel<Reader>,
        {static_cast<unsigned>(ceil_div(op.source.rows, teams)),
         {static_cast<unsigned>(team_warps * kWarp), teams}},
        RowsJob<Reader>{reader, op.out, op.column_factor, op.divides, runs, team_warps, tiles, static_cast<int>((getenv("SF_RAHEAD") ? atoi(getenv("SF_RAHEAD")) : 0) * 500000LL / (reader.width() * Formula::kInputs))});
  });
}

STEPFUSE_FOR_EACH_FORMULA(CudaCall, QuantizeRows);

void run(CudaCall call, const ReciprocalRms& op) {
  cuda::launch(call, rms_kernel, {static_cast<unsigned>(op.rows), kNormWarps * kWarp}, op,
               cuda::any_packet_lanes(op.width, {op.x}) == kHeld);
}

}  // namespace stepfuse
