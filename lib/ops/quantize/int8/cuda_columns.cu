// Quantising columns. A block reads its rows of a strip into shared memory. Each warp then takes a
// slab of 256 rows by 8 columns, and its lanes transpose 8 by 8 squares, which leaves them eight
// runs to rotate.
#include <cooperative_groups.h>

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

constexpr int kMaxThreads = 512;
constexpr int kMaxStripColumns = SwiGluGradients::kResults * StripPlan::kMaxColumns;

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
};

// A block's part of a strip. Its slabs are ordered by run, result and column.
class Strip {
 public:
  template <class Reader>
  __device__ Strip(const ColumnsJob<Reader>& job, Packet* memory)
      : memory_(memory), shift_(__ffs(job.plan.columns / kHeld) - 1), results_(job.plan.results) {
    const unsigned blocks = job.plan.blocks;
    left = blockIdx.x / blocks * job.plan.columns;
    top = int64_t{blockIdx.x % blocks} * job.plan.block_runs * kRotatedRun;
    runs = min(int64_t{job.plan.block_runs}, ceil_div(job.reader.source.rows - top, kRotatedRun));
  }

  int64_t top;
  int left;
  int runs;

  __device__ int packets_across() const { return 1 << shift_; }

  // Calls body(slab, run, result, packet) for this warp's slabs.
  template <class Body>
  __device__ __forceinline__ void for_each_slab(const Body& body) const {
    const int count = runs * results_ << shift_;
#pragma unroll 1
    for (int slab = threadIdx.x / kWarp; slab < count; slab += blockDim.x / kWarp) {
      const int line = slab >> shift_;
      const int run = results_ == 1 ? line : results_ == 2 ? line / 2 : line / 3;
      body(slab, run, line - run * results_, slab & (packets_across() - 1));
    }
  }

  template <class Reader>
  __device__ __forceinline__ void read(const Reader& reader) {
    constexpr int kAtOnce = sizeof(typename Reader::Loaded) < 2 * sizeof(Packet) ? 8 : 4;
    const int packet = threadIdx.x & (packets_across() - 1);
    const int step = blockDim.x >> shift_;
    const int rows = runs * kRotatedRun;
#pragma unroll 1
    for (int first = threadIdx.x >> shift_; first < rows; first += kAtOnce * step) {
      std::array<typename Reader::Loaded, kAtOnce> loaded;
      unrolled<kAtOnce>([&](int i) {
        const int row = first + i * step;
        loaded[i] = reader.load(row < rows ? top + row : reader.source.rows, left + packet * kHeld);
      });
      unrolled<kAtOnce>([&](int i) {
        const int row = first + i * step;
        if (row >= rows) return;
        const auto results = reader.results(loaded[i]);
        unrolled<Reader::kResults>([&](int result) {
          const int slab = ((row / kRotatedRun * results_ + result) << shift_) + packet;
          if (result == 0 || result < results_) at(slab, row % kRotatedRun) = results[result];
        });
      });
    }
  }

  // For each of the slab's columns, the lane's eight rows.
  __device__ __forceinline__ std::array<Packet, kHeld> transposed(int slab) const {
    std::array<std::array<uint32_t, 4>, kHeld> rows;
    unrolled<kHeld>([&](int i) {
      rows[i] = bit_cast<std::array<uint32_t, 4>>(at(slab, cuda::place_in_run() * kHeld + i));
    });
    std::array<Packet, kHeld> columns;
    unrolled<kHeld>([&](int column) {
      const auto pair = [&](int row) {
        return __byte_perm(rows[row][column / 2], rows[row + 1][column / 2],
                           column % 2 == 0 ? 0x5410 : 0x7632);
      };
      columns[column] = {pair(0), pair(2), pair(4), pair(6)};
    });
    return columns;
  }

 private:
  // Swizzled, so that neither eight lanes along the rows nor eight that are 8 rows apart conflict.
  __device__ __forceinline__ Packet& at(int slab, int row) const {
    return memory_[slab * kRotatedRun + (row ^ ((row / 8 ^ slab << (3 - shift_)) & 7))];
  }

  Packet* memory_;
  int shift_;  // the base-2 logarithm of packets_across
  int results_;
};

// Every thread of the cluster calls this, and later finish_sharing().
__device__ __forceinline__ void share_maxima(unsigned* own, unsigned* shared, int count,
                                             int blocks) {
#if __CUDA_ARCH__ >= 900
  const auto cluster = cooperative_groups::this_cluster();
  cluster.sync();
  for (int i = threadIdx.x; i < count * blocks; i += blockDim.x)
    atomicMax(&shared[i % count], *cluster.map_shared_rank(&own[i % count], i / count));
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

// A block's memory must last until the others have read it.
__device__ __forceinline__ void finish_sharing() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

template <class Reader>
__global__ void __launch_bounds__(kMaxThreads, 2)
    columns_kernel(const __grid_constant__ ColumnsJob<Reader> job) {
  extern __shared__ Packet memory[];
  __shared__ unsigned own_maxima[kMaxStripColumns];
  __shared__ unsigned cluster_maxima[kMaxStripColumns];
  __shared__ float reciprocals[kMaxStripColumns];
  const StripPlan& plan = job.plan;
  const int width = job.reader.width();
  const int strip_columns = plan.results * plan.columns;
  const bool is_shared = job.pass == Pass::kWhole && plan.blocks > 1;
  Strip strip(job, memory);
  const cuda::Rotator rotate;
  if (threadIdx.x < strip_columns) own_maxima[threadIdx.x] = cluster_maxima[threadIdx.x] = 0;
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  strip.read(job.reader);
  __syncthreads();

  if (job.pass != Pass::kQuantize) {
    strip.for_each_slab([&](int slab, int /*run*/, int result, int packet) {
      const auto runs = strip.transposed(slab);
      const int lane = threadIdx.x % kWarp;
      unsigned kept = 0;
      unrolled<kHeld>([&](int i) {
        const unsigned largest = cuda::warp_maximum(cuda::largest_magnitude(rotate(runs[i])));
        if (lane == i) kept = largest;
      });
      if (lane < kHeld) atomicMax(&own_maxima[result * plan.columns + packet * kHeld + lane], kept);
    });
  }
  if (is_shared) share_maxima(own_maxima, cluster_maxima, strip_columns, plan.blocks);
  __syncthreads();

  // A thread for each column.
  const int column = strip.left + (threadIdx.x & (plan.columns - 1));
  if (threadIdx.x < strip_columns && column < width) {
    const int result = threadIdx.x / plan.columns;
    unsigned amax = (is_shared ? cluster_maxima : own_maxima)[threadIdx.x];
    unsigned* const in_memory = job.maxima + int64_t{result} * width + column;
    if (job.pass == Pass::kMeasure) atomicMax(in_memory, amax);
    if (job.pass == Pass::kQuantize) amax = *in_memory;
    const float scale = int8_scale(__uint_as_float(amax));
    reciprocals[threadIdx.x] = __frcp_rn(scale);
    if (job.pass != Pass::kMeasure && strip.top == 0) {
      job.out[result].operand.scale.set(column, scale);
      job.out[result].balance.set(column, balance_for(scale));
    }
  }
  if (job.pass == Pass::kMeasure) return;
  __syncthreads();

  strip.for_each_slab([&](int slab, int run, int result, int packet) {
    const Rows& q = job.out[result].operand.q;
    if (!q) return;
    const auto runs = strip.transposed(slab);
    const int first = strip.left + packet * kHeld;
    int8_t* const to =
        q.pointer<int8_t>(first) + strip.top + run * kRotatedRun + cuda::place_in_run() * kHeld;
    unrolled<kHeld>([&](int i) {
      if (first + i >= width) return;
      cuda::store_quantized(to + i * q.stride, rotate(runs[i]),
                            reciprocals[result * plan.columns + packet * kHeld + i]);
    });
  });
  if (is_shared) finish_sharing();
}

template <class Reader>
void launch_columns(const CudaCall& call, ColumnsJob<Reader> job) {
  cuda::lift_limits<columns_kernel<Reader>>(call.device);
  const StripPlan& plan = job.plan;
  const int64_t strips = ceil_div(job.reader.width(), plan.columns);
  // Enough threads to fill a multiprocessor with the blocks that its shared memory takes.
  unsigned threads = plan.shared_bytes() > (size_t{64} << 10) ? kMaxThreads : kMaxThreads / 2;
  if (getenv("SF_THREADS")) threads = atoi(getenv("SF_THREADS"));
  cuda::LaunchShape shape{static_cast<unsigned>(strips * plan.blocks), threads,
                          plan.shared_bytes()};
  if (plan.on_chip) {
    shape.cluster_blocks = static_cast<int>(plan.blocks);
    return cuda::launch(call, columns_kernel<Reader>, shape, job);
  }
  cuda::for_each_index(call, int64_t{plan.results} * job.reader.width(),
                       [maxima = job.maxima] __device__(int64_t i) { maxima[i] = 0; });
  job.pass = Pass::kMeasure;
  cuda::launch(call, columns_kernel<Reader>, shape, job);
  job.pass = Pass::kQuantize;
  if (std::ranges::none_of(job.out, [](const ColumnsOut& out) { return bool{out.operand}; })) {
    // Only the scales are wanted, and one block of each strip writes those.
    job.plan.blocks = 1;
    shape.grid.x = strips;
  }
  cuda::launch(call, columns_kernel<Reader>, shape, job);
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
        launch_columns(call, job);
        is_last_left = op.last_result && !kHasLast;
      });
  if constexpr (Formula::kResults > Formula::kParts) {
    if (is_last_left) quantize(call, last_result_of(op));
  }
}

STEPFUSE_FOR_EACH_FORMULA(CudaCall, QuantizeColumns);

}  // namespace stepfuse
