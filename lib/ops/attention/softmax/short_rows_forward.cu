// Softmax on short rows that are no whole number of packets, as in the attention of vision and text
// encoders. Eight dense rows always are, so a warp moves a span of rows in packets. In between, a
// few lanes take each row from shared memory.
#include <limits>

#include "cuda/async_copy.cuh"
#include "cuda/reduce.cuh"
#include "ops/attention/softmax/short_rows.cuh"

namespace stepfuse {
namespace {

using cuda::kLanes;
using cuda::kWarp;
using cuda::Packet;
using cuda::unrolled;

constexpr int kWarps = 4;
constexpr int kMaxLaneElements = 32;
constexpr int kMaxTeam = 16;  // beyond this, the row engine is faster
constexpr int kSpanBytes = 4096;

using LaneFloats = cuda::Floats<kMaxLaneElements>;

// A lane's elements of a row in shared memory. Whole steps move them in aligned words, with no
// test. One more step takes the rest singly: the last elements, and the first if it is half a word.
template <class T, int kTeam>
class LaneRow {
 public:
  __device__ __forceinline__ LaneRow(T* span, int start, int width)
      : row_(span + start),
        member_(threadIdx.x % kTeam),
        head_(start % kWordLanes),
        whole_steps_(static_cast<unsigned>(width - 1) / kStepColumns),
        width_(width) {}

  // Calls body(the element's place in a lane's array, its column), for columns beyond the row too.
  template <class Body>
  __device__ __forceinline__ void each(const Body& body) const {
    unrolled<kStep>([&](int i) { body(i, single_column(i)); });
    each_word([&](int first, int column) {
      unrolled<kWordLanes>([&](int i) { body(first + i, column + i); });
    });
  }

  __device__ __forceinline__ void load(LaneFloats& z, float scale) const {
    unrolled<kStep>([&](int i) {
      const int column = single_column(i);
      z[i] = column < width_ ? __fmul_rn(widen(row_[column]), scale) : -kInfinity;
    });
    each_word([&](int first, int column) {
      const auto values = cuda::unpack<T, kWordLanes>({word(column)});
      unrolled<kWordLanes>([&](int i) { z[first + i] = __fmul_rn(values[i], scale); });
    });
  }

  template <class Value>
  __device__ __forceinline__ void store(const Value& value) const {
    unrolled<kStep>([&](int i) {
      if (const int column = single_column(i); column < width_) row_[column] = narrow<T>(value(i));
    });
    each_word([&](int first, int column) {
      word(column) =
          cuda::pack<T>(cuda::generate<kWordLanes>([&](int i) { return value(first + i); })).x;
    });
  }

 private:
  static constexpr int kStep = 4;  // elements
  static constexpr int kStepColumns = kStep * kTeam;
  static constexpr unsigned kWordLanes = sizeof(uint32_t) / sizeof(T);

  __device__ int single_column(int i) const {
    return i == 0 && member_ < head_ ? 0 : whole_steps_ * kStepColumns + i * kTeam + member_;
  }

  __device__ uint32_t& word(int column) const { return reinterpret_cast<uint32_t&>(row_[column]); }

  template <class Body>
  __device__ __forceinline__ void each_word(const Body& body) const {
#pragma unroll
    for (int step = 0; step < kMaxLaneElements / kStep - 1; ++step) {
      if (step >= whole_steps_) break;
      unrolled<kStep / kWordLanes>([&](int number) {
        const int passed = step * kStep + number * kWordLanes;
        body(kStep + passed, head_ + member_ * kWordLanes + passed * kTeam);
      });
    }
  }

  T* row_;
  int member_;
  int head_;
  int whole_steps_;
  int width_;
};

// In place.
template <class T, int kTeam>
__device__ __forceinline__ void normalize(const SoftmaxForward& op, const LaneRow<T, kTeam>& row,
                                          int64_t index) {
  LaneFloats z;
  row.load(z, op.scale);
  if (op.causal_queries > 0) {
    const auto visible = static_cast<int>(op.visible(index));
    row.each([&](int i, int column) { z[i] = column < visible ? z[i] : -kInfinity; });
  }
  float largest = std::numeric_limits<float>::lowest();
  row.each([&](int i, int /*column*/) { largest = fmaxf(largest, z[i]); });
  largest = cuda::reduce_lanes(largest, kTeam, [](float a, float b) { return fmaxf(a, b); });

  float sum = 0;
  if (op.log) {
    row.each([&](int i, int /*column*/) { sum += fast_exp(z[i] -= largest); });
    const float logarithm = logf(cuda::reduce_lanes(sum, kTeam, cuda::Add{}));
    row.store([&](int i) { return z[i] - logarithm; });
  } else {
    row.each([&](int i, int /*column*/) { sum += z[i] = fast_exp(z[i] - largest); });
    const float share = fast_reciprocal(cuda::reduce_lanes(sum, kTeam, cuda::Add{}));
    row.store([&](int i) { return z[i] * share; });
  }
}

template <class T, int kTeam>
__global__ void __launch_bounds__(kWarps* kWarp)
    short_rows_kernel(const __grid_constant__ SoftmaxForward op, int span_rows) {
  extern __shared__ __align__(128) Packet shared[];
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const int width = static_cast<int>(op.width);
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int64_t first_row = (int64_t{blockIdx.x} * kWarps + warp) * span_rows;
  if (first_row >= op.rows) return;
  const int rows = static_cast<int>(min(int64_t{span_rows}, op.rows - first_row));
  const int packets = static_cast<unsigned>(rows * width) / kLanes<T>;
  // Only the last span can end within a packet.
  const int rest = packets * kLanes<T> + lane;
  const bool has_rest = rest < rows * width;

  T* const span = reinterpret_cast<T*>(shared) + warp * span_rows * width;
  const T* const from = op.x.pointer<T>(first_row);
#pragma unroll 4
  for (int i = lane; i < packets; i += kWarp) {
    cuda::copy_async(reinterpret_cast<Packet*>(span) + i,
                     reinterpret_cast<const Packet*>(from) + i);
  }
  if (has_rest) span[rest] = from[rest];
  cuda::end_copy_batch();
  cuda::await_copies();
  __syncwarp();

  // Shuffles need the whole warp, so a team beyond the last row works on what the span has there.
#pragma unroll 1
  for (int first = 0; first < rows; first += kWarp / kTeam) {
    const int row = first + lane / kTeam;
    normalize(op, LaneRow<T, kTeam>(span, row * width, width), first_row + row);
  }
  __syncwarp();

  T* const to = op.y.pointer<T>(first_row);
#pragma unroll 4
  for (int i = lane; i < packets; i += kWarp) {
    reinterpret_cast<Packet*>(to)[i] = reinterpret_cast<const Packet*>(span)[i];
  }
  if (has_rest) to[rest] = span[rest];
}

template <class T, int kTeam = 1>
void launch_spans(const CudaCall& call, const SoftmaxForward& op) {
  const int width = static_cast<int>(op.width);
  if constexpr (kTeam < kMaxTeam) {
    // Eight teams on such rows would share one bank.
    const bool rows_collide = sizeof(T) == 2 && kTeam == 4 && (width + 1) % 64 <= 2;
    if (width > kTeam * kMaxLaneElements || rows_collide)
      return launch_spans<T, 2 * kTeam>(call, op);
  }
  const int row_bytes = width * sizeof(T);
  const int least_rows = std::max(kWarp / kTeam, kLanes<T>);
  const int span_rows = std::max(kSpanBytes / row_bytes / least_rows, 1) * least_rows;
  const auto blocks = static_cast<unsigned>(ceil_div(op.rows, kWarps * span_rows));
  cuda::launch(call, short_rows_kernel<T, kTeam>,
               {blocks, kWarps * kWarp, size_t{1} * kWarps * span_rows * row_bytes}, op, span_rows);
}

}  // namespace

bool run_short_rows(const CudaCall& call, const SoftmaxForward& op) {
  if (op.width > kMaxTeam * kMaxLaneElements || !cuda::has_spans(op, {op.x, op.y})) return false;
  dispatch_float(op.y.dtype, [&]<class T>(T) { launch_spans<T>(call, op); });
  return true;
}

}  // namespace stepfuse
