// Quantising columns. A block transposes its rows of a strip as it reads them into shared memory.
// Its warps then rotate each column twice: to find the scale, and to quantise.
#include "cuda/barrier.cuh"
#include "cuda/lift_limits.cuh"
#include "ops/quantize/int8/readers.cuh"
#include "ops/quantize/int8/strip_plan.h"

namespace stepfuse {
namespace {

using cuda::kHeld;
using cuda::kWarp;
using cuda::Packet;
using cuda::StripPlan;
using cuda::unrolled;

constexpr int kThreads = 256;
constexpr int kQuad = 4;  // the columns that a warp takes at once, whose maxima are a packet
constexpr int kRunPackets = kRotatedRun / kHeld;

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
  StripPlan plan;
  Pass pass;
  unsigned* maxima;  // in memory, between two passes
  int ahead;
};

// A block's part of a strip, as lines: the strip's columns of each result in turn.
template <class Reader, int kColumns>
class Strip {
 public:
  __device__ Strip(const ColumnsJob<Reader>& job, Packet* memory)
      : lines((Reader::kResults > 1 ? job.plan.results : 1) * kColumns), memory_(memory) {
    const unsigned blocks = job.plan.blocks;
    rank = blockIdx.x % blocks;
    left = blockIdx.x / blocks * kColumns;
    top = rank * job.plan.block_runs * kRotatedRun;
    runs = min(job.plan.block_runs, (static_cast<int>(job.reader.source.rows) - top - 1) / kRotatedRun + 1);
  }

  int lines;
  int rank;
  int top;
  int left;
  int runs;

  // Starts bringing these rows of a later strip into the L2 cache.
  __device__ __forceinline__ void prefetch(const Reader& reader, int column) const {
    if (column % Reader::kLineColumns != 0) return;
    for (int run = 0; run < runs; ++run)
      reader.prefetch(int64_t{top} + run * kRotatedRun + threadIdx.x, column);
  }

  // A thread takes 8 columns of as many rows as its registers allow.
  __device__ __forceinline__ void read(const Reader& reader) {
    constexpr int kAcross = kColumns / kHeld;
    constexpr int kLoadedPackets = sizeof(typename Reader::Loaded) / sizeof(Packet);
    constexpr int kRows = kLoadedPackets == 1 ? 8 : kLoadedPackets == 2 ? 4 : 2;
    using Piece = std::array<uint32_t, kRows / 2>;
    using Word = std::conditional_t<kRows == 8, uint4, std::conditional_t<kRows == 4, uint2, uint32_t>>;
    const int first_line = threadIdx.x % kAcross * kHeld;
#pragma unroll 1
    for (int row = threadIdx.x / kAcross * kRows; row < runs * kRotatedRun;
         row += kThreads / kAcross * kRows) {
      const auto loaded = reader.template load<kRows, 1, 0>(top + row, left + first_line);
      std::array<std::array<Packet, Reader::kResults>, kRows> values;
      unrolled<kRows>([&](int i) { values[i] = reader.results(loaded[i]); });
      Word* const to = reinterpret_cast<Word*>(at(row / kRotatedRun, first_line, row % kRotatedRun / kHeld)) +
                       row % kHeld / kRows;
      unrolled<Reader::kResults>([&](int result) {
        if (result >= Reader::kParts && result * kColumns >= lines) return;
        unrolled<kHeld>([&](int column) {
          const auto word = [&](int i) {
            return bit_cast<std::array<uint32_t, 4>>(values[i][result])[column / 2];
          };
          Piece piece;
          unrolled<kRows / 2>([&](int i) {
            piece[i] = __byte_perm(word(2 * i), word(2 * i + 1), column % 2 == 0 ? 0x5410 : 0x7632);
          });
          to[(result * kColumns + column) * kRotatedRun / kRows] = bit_cast<Word>(piece);
        });
      });
    }
  }

  // Calls body(line) for the first line of each of this warp's quads.
  template <class Body>
  __device__ __forceinline__ void for_each_quad(const Body& body) const {
#pragma unroll 1
    for (int line = threadIdx.x / kWarp * kQuad; line < lines; line += kThreads / kWarp * kQuad)
      body(line);
  }

  // Calls body(run, i, values) with the lane's rotated values in each run of the quad's i-th line.
  template <class Body>
  __device__ __forceinline__ void rotate_quad(const cuda::Rotator& rotate, int line,
                                              const Body& body) const {
    const Packet* from = at(0, line, cuda::place_in_run());
#pragma unroll 1
    for (int run = 0; run < runs; ++run, from += lines * kRunPackets) {
      std::array<Packet, kQuad> packets;
      unrolled<kQuad>([&](int i) { packets[i] = from[i * kRunPackets]; });
      std::array<cuda::Held, kQuad> values;
      unrolled<kQuad>([&](int i) { values[i] = rotate(packets[i]); });
      unrolled<kQuad>([&](int i) { body(run, i, values[i]); });
    }
  }

 private:
  // Swizzled, so that the threads along a row write to different banks.
  __device__ __forceinline__ Packet* at(int run, int line, int packet) const {
    const int swizzle = line / kHeld * (64 / kColumns) % 8;
    return memory_ + (run * lines + line) * kRunPackets + (packet ^ swizzle);
  }

  Packet* memory_;
};

// Every block's largest magnitude in each line. A block stores its own into all the inboxes.
template <int kLines>
struct Maxima {
  Packet inbox[cuda::kMaxClusterBlocks][kLines / kQuad];
  cuda::Barrier arrived;

  __device__ __forceinline__ unsigned of_line(int line, int blocks) {
    if (blocks > 1) arrived.await(0);
    unsigned amax = 0;
    for (int block = 0; block < blocks; ++block)
      amax = max(amax, reinterpret_cast<const unsigned*>(inbox[block])[line]);
    return amax;
  }
};

template <class Reader, int kColumns>
__global__ void __launch_bounds__(kThreads, 4)
    columns_kernel(const __grid_constant__ ColumnsJob<Reader> job) {
  extern __shared__ Packet memory[];
  __shared__ Maxima<Reader::kResults * kColumns> maxima;
  __shared__ __align__(sizeof(Packet)) float reciprocals[Reader::kResults * kColumns];
  const int width = job.reader.width();
  const int lane = threadIdx.x % kWarp;
  const int sharers = job.pass == Pass::kWhole ? job.plan.blocks : 1;
  Strip<Reader, kColumns> strip(job, memory);
  if (sharers > 1) {
    if (threadIdx.x == 0) {
      maxima.arrived.open(1);
      maxima.arrived.arrive_expecting(sharers * strip.lines * sizeof(unsigned));
    }
    cuda::arrive_in_cluster();
  }
  const cuda::Rotator rotate;
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  if (job.ahead > 0) strip.prefetch(job.reader, strip.left + job.ahead);
  strip.read(job.reader);
  __syncthreads();
  if (sharers > 1) cuda::await_cluster();

  if (job.pass != Pass::kQuantize) {
    strip.for_each_quad([&](int line) {
      cuda::Floats<kQuad> largest{};
      strip.rotate_quad(rotate, line, [&](int /*run*/, int i, const cuda::Held& values) {
        largest[i] = cuda::largest_magnitude(values, largest[i]);
      });
      const Packet own{cuda::warp_maximum(largest[0]), cuda::warp_maximum(largest[1]),
                       cuda::warp_maximum(largest[2]), cuda::warp_maximum(largest[3])};
      if (lane >= sharers) return;
      if (sharers > 1) return maxima.arrived.deliver(lane, &maxima.inbox[strip.rank][line / kQuad], own);
      maxima.inbox[0][line / kQuad] = own;
    });
  }
  if (sharers == 1) __syncthreads();

  if (threadIdx.x < strip.lines) {
    const int result = Reader::kResults > 1 ? threadIdx.x / kColumns : 0;
    const int column = min(strip.left + threadIdx.x % kColumns, width - 1);
    const bool exists = strip.left + threadIdx.x % kColumns < width;
    unsigned* const in_memory = job.maxima + int64_t{result} * width + column;
    const unsigned amax = job.pass == Pass::kQuantize ? *in_memory : maxima.of_line(threadIdx.x, sharers);
    const float scale = int8_scale(__uint_as_float(amax));
    reciprocals[threadIdx.x] = __frcp_rn(scale);
    if (job.pass == Pass::kMeasure) {
      atomicMax(in_memory, amax);
    } else if (exists && strip.rank == 0) {
      job.out[result].operand.scale.set(column, scale);
      job.out[result].balance.set(column, balance_for(scale));
    }
  }
  if (job.pass == Pass::kMeasure) return;
  __syncthreads();

  strip.for_each_quad([&](int line) {
    const Rows& q = job.out[Reader::kResults > 1 ? line / kColumns : 0].operand.q;
    if (!q) return;
    const int column = strip.left + line % kColumns;
    const int stride = q.stride;
    int8_t* const to = static_cast<int8_t*>(q.data) + int64_t{column} * stride + strip.top +
                       cuda::place_in_run() * kHeld;
    const auto factors = cuda::unpack<float>(*reinterpret_cast<const Packet*>(&reciprocals[line]));
    strip.rotate_quad(rotate, line, [&](int run, int i, const cuda::Held& values) {
      const uint2 bytes = cuda::quantized(values, factors[i]);
      if (column + i < width)
        *reinterpret_cast<uint2*>(to + int64_t{i} * stride + run * kRotatedRun) = bytes;
    });
  });
}

template <class Reader, int kColumns>
void launch_columns(const CudaCall& call, ColumnsJob<Reader> job) {
  constexpr auto kKernel = columns_kernel<Reader, kColumns>;
  cuda::lift_limits<kKernel>(call.device, StripPlan::kStaticSharedBytes);
  const StripPlan& plan = job.plan;
  const int64_t strips = ceil_div(job.reader.width(), kColumns);
  job.ahead = round_up<int64_t>((getenv("SF_AHEAD") ? atoi(getenv("SF_AHEAD")) : 0) * 500000LL / (job.reader.source.rows * job.reader.source.inputs.size()), 64);
  cuda::LaunchShape shape{static_cast<unsigned>(strips * plan.blocks), kThreads, plan.shared_bytes()};
  if (plan.on_chip) {
    shape.cluster_blocks = static_cast<int>(plan.blocks);
    return cuda::launch(call, kKernel, shape, job);
  }
  cuda::for_each_index(call, int64_t{plan.results} * job.reader.width(),
                       [maxima = job.maxima] __device__(int64_t i) { maxima[i] = 0; });
  job.pass = Pass::kMeasure;
  cuda::launch(call, kKernel, shape, job);
  job.pass = Pass::kQuantize;
  if (std::ranges::none_of(job.out, [](const ColumnsOut& out) { return bool{out.operand}; })) {
    // Only the scales are wanted, and one block of each strip writes those.
    job.plan.blocks = 1;
    shape.grid.x = strips;
  }
  cuda::launch(call, kKernel, shape, job);
}

}  // namespace

template <class Formula>
void quantize(CudaCall call, const QuantizeColumns<Formula>& op) {
  bool is_last_left = false;
  cuda::dispatch_reader(
      op.source, /*allows_packets=*/true, [&]<class Reader>(const Reader& reader) {
        constexpr bool kHasLast = Reader::kResults > Reader::kParts;
        const int results = kHasLast && op.last_result ? Reader::kResults : Reader::kParts;
        Workspace workspace = call.workspace;
        ColumnsJob<Reader> job{reader,
                               {},
                               cuda::plan_strips(call.device.limits(), op.source.rows, results),
                               Pass::kWhole,
                               op.take_maxima(workspace)};
        for (int part = 0; part < Reader::kParts; ++part) {
          const int64_t first = int64_t{part} * reader.width();
          job.out[part] = {{op.out.q.from(first), op.out.scale.from(first)},
                           op.balance.from(first)};
        }
        if (kHasLast) job.out.back() = {op.last_result};
        if (job.plan.columns == 64) { launch_columns<Reader, 64>(call, job); } else { launch_columns<Reader, 32>(call, job); }
        is_last_left = op.last_result && !kHasLast;
      });
  if constexpr (Formula::kResults > Formula::kParts) {
    if (is_last_left) quantize(call, last_result_of(op));
  }
}

STEPFUSE_FOR_EACH_FORMULA(CudaCall, QuantizeColumns);

}  // namespace stepfuse
