// Quantising columns. A block reads its rows of a strip into shared memory, and its warps rotate
// each column twice: to find the scale, and to quantise. Meanwhile its next rows are on their way.
#include "cuda/barrier.cuh"
#include "cuda/lift_limits.cuh"
#include "ops/quantize/int8/strip.cuh"

namespace stepfuse {
namespace {

using cuda::Held;
using cuda::kHeld;
using cuda::kQuad;
using cuda::kWarp;
using cuda::Packet;
using cuda::StripPlan;
using cuda::unrolled;

enum class Pass : uint8_t { kWhole, kMeasure, kQuantize };

// Where one of the reader's matrices goes.
struct ColumnsOut {
  Int8Rows operand;
  Values balance;
};

template <class Reader>
struct ColumnsJob {
  Reader reader;
  std::array<ColumnsOut, Reader::kResults> out;
  ColumnScratch scratch;
  StripPlan plan;
  Pass pass = Pass::kWhole;
};

// The largest magnitudes that each block of a cluster has found, for one strip. A block is never
// more than a strip ahead of another, so two of these are enough.
template <int kLines>
struct Inbox {
  Packet maxima[cuda::kMaxClusterBlocks][kLines / kQuad];
  cuda::Barrier arrived;

  // The whole warp calls both of these, for a quad.
  __device__ __forceinline__ void send(int line, Packet own, int rank, int blocks) {
    const int lane = threadIdx.x % kWarp;
    if (blocks == 1 && lane == 0) maxima[0][line / kQuad] = own;
    if (blocks > 1 && lane < blocks) arrived.deliver(lane, &maxima[rank][line / kQuad], own);
    __syncwarp();
  }

  // Gives lane l the maximum of line + l % kQuad.
  __device__ __forceinline__ unsigned receive(int line, int blocks) const {
    const int lane = threadIdx.x % kWarp;
    unsigned amax = 0;
    unrolled<cuda::kMaxClusterBlocks * kQuad / kWarp>([&](int i) {
      const int block = min((i * kWarp + lane) / kQuad, blocks - 1);
      amax = max(amax, reinterpret_cast<const unsigned*>(maxima[block])[line + lane % kQuad]);
    });
    for (int distance = kQuad; distance < kWarp; distance *= 2)
      amax = max(amax, __shfl_xor_sync(cuda::kWholeWarp, amax, distance));
    return amax;
  }
};

template <class Reader>
__device__ __noinline__ void store_scale(const ColumnsJob<Reader>& job, int result, int column, float scale) {
  const ColumnsOut& out = job.out[result];
  const int width = job.reader.width();
  out.operand.scale.set(column, scale);
  if (!out.balance) return;
  const float balance = balance_for(scale);
  out.balance.at<float>(column) = balance;
  const cuda::SplitVector reciprocals(job.scratch.reciprocals, job.reader.source.width());
  int index = result * width + column;
  reciprocals.set(index, 1 / balance);
  // A row's last packet may reach beyond the last column.
  while (column == width - 1 && ++index % kHeld != 0) reciprocals.set(index, 1);
}

// x is the block's rank in its strips, and y the first of those strips.
template <class Reader, int kColumns>
__global__ void __launch_bounds__(StripPlan::kThreads, 3)
    columns_kernel(const __grid_constant__ ColumnsJob<Reader> job) {
  using Strip = cuda::Strip<Reader, kColumns>;
  extern __shared__ Packet memory[];
  __shared__ Inbox<Reader::kResults * kColumns> inboxes[2];
  const Reader& reader = job.reader;
  const int width = reader.width();
  const int lane = threadIdx.x % kWarp;
  const int sharers = job.pass == Pass::kWhole ? gridDim.x : 1;
  Strip strip(reader, job.plan, blockIdx.x, memory);
  if (sharers > 1) {
    if (threadIdx.x < 2) inboxes[threadIdx.x].arrived.open(1);
    __syncwarp();
    cuda::arrive_in_cluster();
  }
  const cuda::Rotator rotate;
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  typename Strip::Round round = strip.request(reader, 0, blockIdx.y * kColumns);
  if (sharers > 1) cuda::await_cluster();

  const int step = gridDim.y * kColumns;
#pragma unroll 1
  for (int left = blockIdx.y * kColumns, turn = 0; left < width; left += step, ++turn) {
    auto& inbox = inboxes[turn % 2];
    if (sharers > 1 && threadIdx.x == 0)
      inbox.arrived.arrive_expecting(sharers * strip.lines * sizeof(unsigned));
#pragma unroll 1
    for (int row = 0, rows = strip.runs * kRotatedRun; row < rows; row += Strip::kRoundRows) {
      strip.put(reader, row, round);
      const bool is_last = row + Strip::kRoundRows >= rows;
      round = strip.request(reader, is_last ? 0 : row + Strip::kRoundRows, is_last ? left + step : left);
    }
    __syncthreads();

    if (job.pass != Pass::kQuantize) {
      strip.for_each_quad([&](int line) {
        cuda::Floats<kQuad> largest{};
        strip.rotate_quad(rotate, line, [&](int i, const Held& values) {
          largest[i] = cuda::largest_magnitude(values, largest[i]);
        });
        const Packet own{cuda::warp_maximum(largest[0]), cuda::warp_maximum(largest[1]),
                         cuda::warp_maximum(largest[2]), cuda::warp_maximum(largest[3])};
        inbox.send(line, own, blockIdx.x, sharers);
      });
    }
    if (sharers > 1) inbox.arrived.await(turn / 2 % 2);

    strip.for_each_quad([&](int line) {
      const int result = Reader::kResults > 1 ? line / kColumns : 0;
      const int first = left + line % kColumns;
      if (first >= width) return;
      // The spare lines of a last quad are zeros, and are neither recorded nor stored.
      const bool records = lane < min(kQuad, width - first);
      unsigned* const in_memory = job.scratch.maxima + result * width + min(first + lane % kQuad, width - 1);
      const unsigned amax = job.pass == Pass::kQuantize ? *in_memory : inbox.receive(line, sharers);
      if (job.pass == Pass::kMeasure) {
        if (records) atomicMax(in_memory, amax);
        return;
      }
      const float scale = int8_scale(__uint_as_float(amax));
      // The blocks take turns at this, so that none falls behind.
      if (records && blockIdx.x == line / kQuad % gridDim.x) store_scale(job, result, first + lane, scale);

      const Rows& q = job.out[result].operand.q;
      if (!q) return;
      const float reciprocal = fast_reciprocal(scale);
      const auto factors = cuda::generate<kQuad>([&](int i) { return __shfl_sync(cuda::kWholeWarp, reciprocal, i); });
      const unsigned stride = q.stride;
      int8_t* to = static_cast<int8_t*>(q.data) + uint64_t{stride} * first + strip.top + cuda::place_in_run() * kHeld;
      strip.rotate_quad(rotate, line, [&](int i, const Held& values) {
        if (Reader::kHasWholePackets || first + i < width)
          *reinterpret_cast<uint2*>(to + uint64_t{stride} * i) = cuda::quantized(values, factors[i]);
        if (i == kQuad - 1) to += kRotatedRun;
      });
    });
    __syncthreads();
  }
}

template <class Reader, int kColumns>
void launch_columns(const CudaCall& call, ColumnsJob<Reader> job) {
  constexpr auto kKernel = columns_kernel<Reader, kColumns>;
  cuda::lift_limits<kKernel>(call.device, 2 * sizeof(Inbox<Reader::kResults * kColumns>));
  const StripPlan& plan = job.plan;
  cuda::LaunchShape shape{static_cast<unsigned>(plan.blocks), StripPlan::kThreads,
                          plan.shared_bytes(), plan.on_chip ? plan.blocks : 1};
  const int64_t resident = cuda::resident_count(call, kKernel, shape);
  shape.grid.y = cuda::strip_groups(ceil_div(job.reader.width(), kColumns),
                                    shape.cluster_blocks > 1 ? resident : resident / plan.blocks);
  if (plan.on_chip) return cuda::launch(call, kKernel, shape, job);

  cuda::for_each_index(call, int64_t{plan.results} * job.reader.width(),
                       [maxima = job.scratch.maxima] __device__(int64_t i) { maxima[i] = 0; });
  job.pass = Pass::kMeasure;
  cuda::launch(call, kKernel, shape, job);
  job.pass = Pass::kQuantize;
  // If only the scales are wanted, one block in each strip can write them.
  if (std::ranges::none_of(job.out, [](const ColumnsOut& out) { return bool{out.operand}; })) shape.grid.x = 1;
  cuda::launch(call, kKernel, shape, job);
}

// Returns whether it has also made the last result.
template <class Formula, class Reader>
bool quantize_with(CudaCall call, const QuantizeColumns<Formula>& op, const Reader& reader) {
  const bool makes_last = Reader::kResults > Reader::kParts && op.last_result;
  const int results = makes_last ? Reader::kResults : Reader::kParts;
  ColumnsJob<Reader> job{reader, {}, ColumnScratch::take(call.workspace, op.source),
                         cuda::plan_strips(call.device.limits(), op.source.rows, results)};
  for (int part = 0; part < Reader::kParts; ++part) {
    const int64_t first = int64_t{part} * reader.width();
    job.out[part] = {{op.out.q.from(first), op.out.scale.from(first)}, op.balance.from(first)};
  }
  if (makes_last) job.out.back() = {op.last_result};
  if (job.plan.columns == 64) {
    launch_columns<Reader, 64>(call, job);
  } else {
    launch_columns<Reader, 32>(call, job);
  }
  return makes_last;
}

}  // namespace

template <class Formula>
void quantize(CudaCall call, const QuantizeColumns<Formula>& op) {
  [[maybe_unused]] bool made_last = false;
  cuda::dispatch_reader(op.source, /*allows_packets=*/true,
                        [&](const auto& reader) { made_last = quantize_with(call, op, reader); });
  if constexpr (Formula::kResults > Formula::kParts) {
    if (op.last_result && !made_last) quantize(call, last_result_of(op));
  }
}

STEPFUSE_FOR_EACH_FORMULA(CudaCall, QuantizeColumns);

}  // namespace stepfuse
