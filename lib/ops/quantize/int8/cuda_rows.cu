// A team of warps holds a row in its registers while it finds the scale. A row too wide for that is
// read twice, a tile at a time.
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

template <class Reader>
struct RowsJob {
  Reader reader;
  Int8Rows out;
  const float* reciprocals;  // optional: of the balance
  int padded_width;          // of each part
  int tiles;
  int rows_ahead;  // if not 0, that later row is brought into the L2 cache
};

// A warp's adjacent runs of each part.
template <class Reader>
class Runs {
 public:
  // As many as let a thread keep within 64 registers.
  static constexpr int kCount = Reader::kLoads == 1 ? 8 : Reader::kLoads == 2 ? 4 : 3;

  __device__ __forceinline__ Runs(const RowsJob<Reader>& job, int row, int tile)
      : column_((tile * blockDim.x + threadIdx.x) / kWarp * kCount * kRotatedRun +
                cuda::place_in_run() * kHeld) {
    const Reader& reader = job.reader;
    const auto loaded = reader.template load<kCount, 0, kRotatedRun>(row, column_);
    // Zeros beyond the row may take any column's factor.
    const int last = (reader.width() - 1) / kHeld;
    const auto packet_index = [&](int i) { return min(column_ / kHeld + i * kWarp, last); };
    if constexpr (Reader::kCanScale) {
      if (reader.source.column_factor) {
        unrolled<kCount>(
            [&](int i) { packets_[i][0] = reader.scaled(loaded[i], packet_index(i) * kHeld); });
        return;
      }
    }
    unrolled<kCount>([&](int i) {
      const auto results = reader.results(loaded[i]);
      unrolled<Reader::kParts>([&](int part) { packets_[i][part] = results[part]; });
    });
    if (job.reciprocals == nullptr) return;
    for_each([&](int i, int part) {
      const float* factors = job.reciprocals + (part * (last + 1) + packet_index(i)) * kHeld;
      packets_[i][part] = cuda::times(cuda::unpack<BF16>(packets_[i][part]), factors);
    });
  }

  __device__ __forceinline__ float largest_magnitude(const cuda::Rotator& rotate,
                                                     float so_far) const {
    for_each([&](int i, int part) {
      so_far = cuda::largest_magnitude(rotate(packets_[i][part]), so_far);
    });
    return so_far;
  }

  __device__ __forceinline__ void store(const cuda::Rotator& rotate, float reciprocal, int8_t* q,
                                        int padded_width) const {
    for_each([&](int i, int part) {
      const uint2 bytes = cuda::quantized(rotate(packets_[i][part]), reciprocal);
      if (i * kRotatedRun < padded_width - column_)
        *reinterpret_cast<uint2*>(q + (part * padded_width + column_) + i * kRotatedRun) = bytes;
    });
  }

 private:
  template <class Body>
  __device__ __forceinline__ static void for_each(const Body& body) {
    unrolled<kCount>([&](int i) { unrolled<Reader::kParts>([&](int part) { body(i, part); }); });
  }

  int column_;  // the lane's, in the first run
  Packet packets_[kCount][Reader::kParts];
};

template <class Reader>
__global__ void __launch_bounds__(kMaxWarps* kWarp)
    rows_kernel(const __grid_constant__ RowsJob<Reader> job) {
  __shared__ unsigned maxima[kLeastWarps][kMaxWarps];
  const int lane = threadIdx.x % kWarp;
  // Spare teams repeat the last row.
  const int row =
      min(blockIdx.x * blockDim.y + threadIdx.y, static_cast<unsigned>(job.reader.source.rows) - 1);
  const cuda::Rotator rotate;
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();

  if (job.rows_ahead > 0) job.reader.prefetch_row(int64_t{row} + job.rows_ahead);

  float amax = 0;
  float reciprocal = 0;
  // Out through the tiles for the scale, and back for the values. The last is still at hand.
#pragma unroll 1
  for (int turn = 1 - job.tiles; turn < job.tiles; ++turn) {
    const Runs<Reader> runs(job, row, job.tiles - 1 - abs(turn));
    if (turn <= 0) amax = runs.largest_magnitude(rotate, amax);
    if (turn < 0) continue;
    if (turn == 0) {
      const unsigned own = cuda::warp_maximum(amax);
      if (lane == 0) maxima[threadIdx.y][threadIdx.x / kWarp] = own;
      __syncthreads();
      const unsigned theirs = lane < blockDim.x / kWarp ? maxima[threadIdx.y][lane] : 0;
      const float scale = int8_scale(__uint_as_float(__reduce_max_sync(cuda::kWholeWarp, theirs)));
      if (threadIdx.x == 0) job.out.scale.template at<float>(row) = scale;
      reciprocal = fast_reciprocal(scale);
    }
    runs.store(rotate, reciprocal, job.out.q.template pointer<int8_t>(row), job.padded_width);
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
  const float* const reciprocals =
      op.balance ? ColumnScratch::take(call.workspace, op.source).reciprocals : nullptr;
  cuda::dispatch_reader(op.source, runs_keep_to_parts, [&]<class Reader>(const Reader& reader) {
    const int runs = ceil_div(reader.width(), kRotatedRun);
    const int tiles = ceil_div(runs, kMaxWarps * Runs<Reader>::kCount);
    const unsigned team_warps = ceil_div(runs, tiles * Runs<Reader>::kCount);
    const unsigned teams = ceil_div<unsigned>(kLeastWarps, team_warps);
    // A block that waits for factors after its formula leaves memory idle, unless it reads ahead.
    const cuda::DeviceLimits& limits = call.device.limits();
    const bool reads_ahead =
        Formula::kInputs > 1 && reciprocals != nullptr && limits.overlaps_launches;
    const int rows_ahead = reads_ahead ? 3 * limits.multiprocessors / 2 : 0;
    const RowsJob<Reader> job{reader, op.out, reciprocals, runs * kRotatedRun, tiles, rows_ahead};
    cuda::launch(
        call, rows_kernel<Reader>,
        {static_cast<unsigned>(ceil_div(op.source.rows, teams)), {team_warps * kWarp, teams}}, job);
  });
}

STEPFUSE_FOR_EACH_FORMULA(CudaCall, QuantizeRows);

void run(CudaCall call, const ReciprocalRms& op) {
  cuda::launch(call, rms_kernel, {static_cast<unsigned>(op.rows), kNormWarps * kWarp}, op,
               cuda::any_packet_lanes(op.width, {op.x}) == kHeld);
}

}  // namespace stepfuse
