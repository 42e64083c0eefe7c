// Softmax's gradient on short rows that are no whole number of packets. A block holds a span of
// dense rows in registers, in aligned packets. A packet has parts of at most two rows, and only the
// parts' sums pass through shared memory.
#include <bit>

#include "core/divisor.h"
#include "cuda/reduce.cuh"
#include "ops/attention/softmax/short_rows.cuh"

namespace stepfuse {
namespace {

using cuda::Floats;
using cuda::kLanes;
using cuda::kWarp;
using cuda::Packet;
using cuda::unrolled;

constexpr int kSlots = 4;
constexpr int kMaxThreads = 256;
constexpr int kMaxPackets = kSlots * kMaxThreads;

struct Spans {
  SoftmaxBackward op;
  Divisor width;
  Divisor queries;
  int rows;       // in a span
  int row_lanes;  // that add up a row's parts
};

// The last packet of a tensor may be cut short, to `count` elements.
template <class T>
__device__ __forceinline__ Packet load(const T* from, int count) {
  if (count >= kLanes<T>) return *reinterpret_cast<const Packet*>(from);
  std::array<T, kLanes<T>> elements{};
  unrolled<kLanes<T> - 1>([&](int i) {
    if (i < count) elements[i] = from[i];
  });
  return bit_cast<Packet>(elements);
}

template <class T>
__device__ __forceinline__ void store(T* to, int count, Packet packet) {
  if (count >= kLanes<T>) return cuda::store_packet(to, packet);
  const auto elements = bit_cast<std::array<T, kLanes<T>>>(packet);
  unrolled<kLanes<T> - 1>([&](int i) {
    if (i < count) to[i] = elements[i];
  });
}

template <class T, bool kLog>
__global__ void __launch_bounds__(kMaxThreads, 4)
    short_rows_kernel(const __grid_constant__ Spans spans) {
  constexpr int kCount = kLanes<T>;
  // Packet p's part of row r is at p + r, so a row's parts are adjacent.
  __shared__ float parts[2 * kMaxPackets];
  __shared__ float sums[kMaxPackets + 1];
  cuda::await_earlier_kernels();
  const SoftmaxBackward& op = spans.op;
  const int64_t first_row = int64_t{blockIdx.x} * spans.rows;
  const int rows = static_cast<int>(min(int64_t{spans.rows}, op.rows - first_row));
  const int elements = rows * spans.width;

  // Calls body(slot, its first element) for each of this thread's packets.
  const auto each_slot = [&](const auto& body) {
    unrolled<kSlots>([&](int slot) {
      const int first = (slot * blockDim.x + threadIdx.x) * kCount;
      if (first < elements) body(slot, first);
    });
  };
  const bool is_causal = op.causal_queries > 0;
  const int first_query = is_causal ? static_cast<int>(first_row % op.causal_queries) : 0;
  // A packet's values, with zeros where the causal mask hides them.
  const auto masked = [&](const Floats<kCount>& values, int row, int column) {
    if (!is_causal) return values;
    // A bit for each lane that is before the end of a row's visible columns.
    const auto visible = [&](int rows_on) {
      const int query = spans.queries.divide(first_query + row + rows_on).remainder;
      const int end = query + 1 + spans.width - spans.queries + rows_on * spans.width - column;
      return (1U << min(max(end, 0), kCount)) - 1;
    };
    const unsigned shown = visible(0) | (visible(1) & ~0U << min(spans.width - column, kCount));
    return cuda::generate<kCount>([&](int i) { return (shown >> i & 1) != 0 ? values[i] : 0; });
  };

  std::array<Packet, kSlots> dy_packets;
  std::array<Packet, kSlots> y_packets;
  each_slot([&](int slot, int first) {
    dy_packets[slot] = load(op.dy.pointer<T>(first_row) + first, elements - first);
    y_packets[slot] = load(op.y.pointer<T>(first_row) + first, elements - first);
  });

  each_slot([&](int slot, int first) {
    const auto [row, column] = spans.width.divide(first);
    const auto dy = cuda::unpack<T>(dy_packets[slot]);
    const auto y = cuda::unpack<T>(y_packets[slot]);
    const auto terms = masked(
        cuda::generate<kCount>([&](int i) { return kLog ? dy[i] : dy[i] * y[i]; }), row, column);
    const int left = spans.width - column;
    float own = terms[0];
    float next = 0;
    unrolled<kCount - 1>([&](int i) {
      if (i + 1 < left) {
        own += terms[i + 1];
      } else {
        next += terms[i + 1];
      }
    });
    parts[first / kCount + row] = own;
    if (left < kCount) parts[first / kCount + row + 1] = next;
  });
  __syncthreads();

  const int lane_shift = __ffs(spans.row_lanes) - 1;
  const int lane = threadIdx.x & (spans.row_lanes - 1);
#pragma unroll 1
  for (int passed = 0; passed < rows; passed += blockDim.x >> lane_shift) {
    const int row = passed + (threadIdx.x >> lane_shift);
    const unsigned start = row * spans.width;
    const int end = row < rows ? (start + spans.width - 1) / kCount + 1 : 0;
    float sum = 0;
#pragma unroll 2
    for (int packet = start / kCount + lane; packet < end; packet += spans.row_lanes) {
      sum += parts[packet + row];
    }
    sum = cuda::reduce_lanes(sum, spans.row_lanes, cuda::Add{});
    if (row < rows && lane == 0) sums[row] = sum;
  }
  __syncthreads();

  each_slot([&](int slot, int first) {
    const auto [row, column] = spans.width.divide(first);
    const auto dy = cuda::unpack<T>(dy_packets[slot]);
    const auto y = cuda::unpack<T>(y_packets[slot]);
    const float own = sums[row];
    const float next = sums[min(row + 1, rows - 1)];
    const auto dx = cuda::generate<kCount>([&](int i) {
      const float sum = i < spans.width - column ? own : next;
      return kLog ? op.scale * (dy[i] - fast_exp(y[i]) * sum) : op.scale * y[i] * (dy[i] - sum);
    });
    store(op.dx.pointer<T>(first_row) + first, elements - first,
          cuda::pack<T>(masked(dx, row, column)));
  });
}

}  // namespace

bool run_short_rows(const CudaCall& call, const SoftmaxBackward& op) {
  const int lanes = sizeof(Packet) / size_of(op.dx.dtype);
  // A span of `lanes` rows has `width` packets.
  if (op.width < lanes || op.width > kMaxPackets || !cuda::has_spans(op, {op.dy, op.y, op.dx})) {
    return false;
  }
  const int width = static_cast<int>(op.width);
  const int runs = kMaxPackets / width;
  const int rows = runs * lanes;
  const int threads = round_up(ceil_div(runs * width, kSlots), kWarp);
  const int row_lanes = std::bit_floor<unsigned>(std::clamp(threads / rows, 1, kWarp));
  const cuda::LaunchShape shape{static_cast<unsigned>(ceil_div(op.rows, rows)),
                                static_cast<unsigned>(threads)};
  dispatch_float(op.dx.dtype, [&]<class T>(T) {
    cuda::launch(call, op.log ? short_rows_kernel<T, true> : short_rows_kernel<T, false>, shape,
                 Spans{op, width, op.causal_queries, rows, row_lanes});
  });
  return true;
}

}  // namespace stepfuse
